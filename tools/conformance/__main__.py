"""`python -m tools.conformance [--batch] [pytest arguments]`. Fails on a difference that the docs do not list."""

import os
import re
import subprocess
import sys
import tarfile
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

from tools.programs import CACHE
from tools.servers import HOST, ReplicaSet

ROOT = CACHE.parent
FOLDER = CACHE / "conformance"
SUITES = (
    *("collection", "cursor", "bulk", "client_bulk_write", "session", "sessions_unified"),
    *("transactions", "transactions_unified", "connection_monitoring"),
)


def download() -> Path:
    name = f"pymongo-{version('pymongo')}"
    if not (FOLDER / name).exists():
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", "pymongo"]
        subprocess.run([*pip, "--dest", FOLDER, name.replace("-", "==")], check=True)
        with tarfile.open(FOLDER / f"{name}.tar.gz") as archive:
            # Only its tests, so that they import the PyMongo that is installed.
            archive.extractall(
                FOLDER, [each for each in archive if each.name.startswith(f"{name}/test/")], filter="data"
            )
    return FOLDER / name


def run(source: Path, client: str, arguments: list[str]) -> dict[str, str]:
    """Each test's outcome, on a server of its own."""
    report, log = FOLDER / f"{client}.xml", FOLDER / f"{client}.log"
    print(f"Running on the {client} client; the output goes to {log.relative_to(ROOT)}", flush=True)
    report.unlink(missing_ok=True)
    with ReplicaSet() as servers, log.open("w") as output:
        # Some of the transactions are too large for the usual test server's cache.
        servers.members[0].run("setParameter", wiredTigerEngineRuntimeConfig="cache_size=2G")
        address = {"DB_IP": HOST, "DB_PORT": str(servers.members[0].port)}
        files = [f"test/test_{suite}.py" for suite in SUITES]
        subprocess.run(
            [sys.executable, "-m", "tools.conformance.runner", client, f"--junitxml={report}", *files, *arguments],
            cwd=source,
            env={**os.environ, **address, "PYTHONPATH": str(ROOT)},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    outcomes = {}
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"{case.attrib['classname'].rpartition('.')[2]}.{case.attrib['name']}"
        outcomes[name] = next((each.tag for each in case if each.tag in ("failure", "error", "skipped")), "passed")
    return outcomes


def main() -> None:
    arguments = [each for each in sys.argv[1:] if each != "--batch"]
    source = download()
    theirs = run(source, "pymongo", arguments)
    ours = run(source, "batching" if "--batch" in sys.argv else "greenpool", arguments)
    listed = re.findall(r"`(Test\w+\.test_[\w*]+)`", (ROOT / "docs" / "conformance.md").read_text())
    passed = [name for name, outcome in theirs.items() if outcome == "passed"]
    differing = [name for name in passed if ours.get(name) != "passed"]
    unlisted = [name for name in differing if not any(fnmatch(name, pattern) for pattern in listed)]
    print(f"{len(passed)} pass on PyMongo's client, and {len(passed) - len(differing)} of those on greenpool's.")
    for name in differing:
        print("  UNEXPECTED" if name in unlisted else "  listed in the docs", name)
    sys.exit(1 if unlisted or not passed else 0)


main()
