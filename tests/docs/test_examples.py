"""The manual's code runs, and so do the README's from a real installation."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT


def blocks_in(page, language="python"):
    """Those with a title are left out: each shows a file of examples/, which has its own test."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


README = ROOT / "README.md"
PAGES = {page.name: page for page in [README, *sorted((ROOT / "docs").glob("*.md"))] if blocks_in(page)}


def run(*command, cwd=ROOT, env=None):
    finished = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run(page, environment, tmp_path):
    (program := tmp_path / "page.py").write_text("\n".join(blocks_in(PAGES[page])))
    run(sys.executable, program, env=environment)


def test_the_readmes_figures_are_those_of_the_benchmarks():
    def summary(page):
        return re.search(r"<!-- summary -->\n(.*?\|)\n\n", page.read_text(), re.DOTALL)[1]

    assert summary(README) == summary(ROOT / "docs" / "benchmarks.md")


def test_a_block_that_is_titled_with_a_file_shows_that_file():
    pages = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    blocks = re.findall(r'^```python title="(examples/.*?)"\n(.*?)^```', pages, re.DOTALL | re.MULTILINE)
    assert blocks
    for path, block in blocks:
        assert block == (ROOT / path).read_text(), path


def test_the_readme_shows_the_quickstart():
    assert blocks_in(README)[0] == (ROOT / "examples" / "quickstart.py").read_text()


def test_the_tenants_example_stays_under_its_cap(environment):
    printed = run(sys.executable, "examples/tenants.py", env=environment)
    assert 0 < int(re.search(r"(\d+) connections", printed)[1]) <= 30


def test_the_demo_uses_a_given_server_and_writes_nothing_there(environment, admin):
    def writes():
        counters = admin.admin.command("serverStatus")["opcounters"]
        return counters["insert"], admin.list_database_names()

    before = writes()
    assert run(sys.executable, "-m", "examples.demo", env=environment).count("yes  ") == 3
    assert writes() == before


def test_the_demo_starts_a_server_of_its_own(environment):
    alone = {name: value for name, value in environment.items() if name != "MONGODB_URI"}
    assert run(sys.executable, "-m", "examples.demo", env=alone).count("yes  ") == 3


@pytest.mark.timeout(400)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_example_runs_from_an_empty_environment(source, environment, tmp_path):
    copy, python = tmp_path / "source", tmp_path / "venv" / "bin" / "python"
    shutil.copytree(
        ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "site", "__pycache__")
    )
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, copy)
        install = "pip install --no-compile *.whl"
    else:
        identity = ("-c", "user.name=greenpool", "-c", "user.email=", "-c", "commit.gpgsign=false")
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Everything"]):
            run("git", *command, cwd=copy)
        install = blocks_in(README, "sh")[-1]
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    variables = {"PATH": f"{python.parent}:{os.environ['PATH']}", "REPOSITORY": f"file://localhost{copy}"}
    run("sh", "-ec", install, cwd=tmp_path, env={**os.environ, **variables})
    shutil.rmtree(copy)
    assert "1000 greenlets" in run(python, "-c", blocks_in(README)[0], cwd=tmp_path, env=environment)

    (tmp_path / "typed.py").write_text(TYPED_USE)
    run(sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "typed.py", cwd=tmp_path)


TYPED_USE = """
import smtplib
from typing import Any, assert_type

import greenpool
import greenpool.adapters.wsgi

pool = greenpool.Pool(smtplib.SMTP, max_size=5)
with pool.lease() as smtp:
    assert_type(smtp, smtplib.SMTP)
assert_type(pool.current(), smtplib.SMTP)
assert_type(greenpool.get_pool(smtplib.SMTP, host="mail").client, smtplib.SMTP)
assert_type(pool.stats().open, int)
client: greenpool.MongoClient[dict[str, Any]] = greenpool.MongoClient("mongodb://db", suffix="reports")
assert_type(greenpool.get_pool(client).client, greenpool.MongoClient[dict[str, Any]])
greenpool.Pool(smtplib.SMTP, max_sise=1)  # type: ignore[call-arg]
assert_type(client.shop.orders.find_one(), dict[str, Any] | None)
assert_type(client["shop"].orders.find_one(), dict[str, Any] | None)
assert_type(client.get_database("shop").orders.find_one(), dict[str, Any] | None)


@greenpool.scope()
def work(number: int) -> str:
    return str(number)


assert_type(work(1), str)
"""
