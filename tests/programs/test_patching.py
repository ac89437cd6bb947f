"""The table of orders in docs/patching.md, row by row."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT, run_program

WORKS = "works"
TOO_LATE = "PatchError: PyMongo was imported before the process was patched.*Patch before anything imports pymongo"
PATCH_ALL = r"PatchError: .*Call gevent.monkey.patch_all\(\) or eventlet.monkey_patch\(\) first"

ORDERS = [
    ("patch, make", WORKS, WORKS),
    ("import greenpool, patch, make", WORKS, WORKS),
    ("import pymongo, patch, make", WORKS, TOO_LATE),
    ("make, patch", WORKS, TOO_LATE),
    ("make, use, patch", WORKS, TOO_LATE),
    ("make, use, patch, use", WORKS, None),
    ("make, use, patch, make another, use", WORKS, None),
    ("skip thread, make", WORKS, WORKS),
    ("skip select, make", WORKS, WORKS),
    ("skip time, make", PATCH_ALL, None),
    ("skip socket, make", PATCH_ALL, None),
    ("make", PATCH_ALL, PATCH_ALL),
]
CASES = [(steps, False, plain) for steps, plain, _ in ORDERS] + [(steps, True, tls) for steps, _, tls in ORDERS if tls]


@pytest.fixture
def urls(guarded):
    """One server, without TLS and with it."""
    return {False: guarded.url, True: f"{guarded.url}/?tls=true&tlsCAFile={guarded.ca_file}"}


def outcome(runtime, url, steps):
    command = [sys.executable, "-m", "tests.programs.apps.orders", runtime, url, *steps.split(", ")]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60, check=True).stdout


@pytest.mark.parametrize("runtime", ["gevent", "eventlet"])
@pytest.mark.parametrize(("steps", "tls", "expected"), CASES, ids=[f"{steps}, tls={tls}" for steps, tls, _ in CASES])
def test_each_order_works_or_names_the_cure(urls, runtime, steps, tls, expected):
    if (runtime, steps) == ("eventlet", "skip thread, make"):
        expected = PATCH_ALL
    assert re.match(expected, outcome(runtime, urls[tls], steps))


def test_patching_with_both_is_refused(urls):
    assert "patch with only one of them" in outcome("gevent", urls[False], "patch eventlet, patch gevent, make")


@pytest.mark.parametrize("runtime", ["gevent", "eventlet"])
def test_monitors_from_before_patching_end_quietly(urls, runtime):
    program = """
        import sys, warnings, greenpool, tools.runtimes
        client = greenpool.MongoClient(sys.argv[1])
        client.admin.command("ping")
        threads = set(sys._current_frames())
        warnings.simplefilter("ignore")
        tools.runtimes.patch(sys.argv[2])
        from tests.support import eventually
        eventually(lambda: len(threads & set(sys._current_frames())) == 1)
        client.admin.command("ping")
    """
    run_program(program, urls[False], runtime, runtime="threads")
