"""`python -m tools.conformance [--batch] [--suite NAME]... [pytest arguments]`.

Fails on a difference that docs/conformance.md does not list.
"""

import argparse
import os
import re
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path
from xml.etree import ElementTree

from tools.conformance.common import FOLDER, ROOT, download, read_outcomes
from tools.servers import HOST, ReplicaSet

SUITES = (
    *("collection", "cursor", "bulk", "client_bulk_write", "session", "sessions_unified"),
    *("transactions", "transactions_unified", "connection_monitoring"),
    *("crud_unified", "retryable_reads", "retryable_reads_unified", "retryable_writes", "retryable_writes_unified"),
    *("csot", "command_monitoring", "monitoring", "operation_id_retry", "client_backpressure", "custom_types"),
    "change_stream",
)


def run(source: Path, client: str, suites: list[str], arguments: list[str]) -> Path:
    """Runs the tests on a server of their own, and returns the report."""
    report, log = FOLDER / f"{client}.xml", FOLDER / f"{client}.log"
    print(f"Running on the {client} client; the output goes to {log.relative_to(ROOT)}", flush=True)
    report.unlink(missing_ok=True)
    with ReplicaSet() as servers, log.open("w") as output:
        # Some of the transactions are too large for the usual test server's cache.
        servers.members[0].run("setParameter", wiredTigerEngineRuntimeConfig="cache_size=2G")
        address = {"DB_IP": HOST, "DB_PORT": str(servers.members[0].port)}
        files = [f"test/test_{suite}.py" for suite in suites]
        subprocess.run(
            [sys.executable, "-m", "tools.conformance.runner", client, f"--junitxml={report}", *files, *arguments],
            cwd=source,
            env={**os.environ, **address, "PYTHONPATH": str(Path(__file__).resolve().parents[2])},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--batch", action="store_true", help="give our clients batch=True")
    parser.add_argument("--suite", action="append", help="run test_SUITE.py, and not all the usual suites")
    options, arguments = parser.parse_known_args()
    source, suites = download("pymongo", "test"), options.suite or list(SUITES)
    theirs = read_outcomes(run(source, "pymongo", suites, arguments))
    ours = read_outcomes(report := run(source, "batching" if options.batch else "greenpool", suites, arguments))
    direct = [int(each.attrib["value"]) for each in ElementTree.parse(report).iterfind(".//property[@name='direct']")]
    listed = re.findall(r"`(Test\w+\.test_[\w*]+)`", (ROOT / "docs" / "conformance.md").read_text())
    passed = [name for name, outcome in theirs.items() if outcome == "passed"]
    differing = [name for name in passed if ours.get(name) != "passed"]
    unlisted = [name for name in differing if not any(fnmatch(name, pattern) for pattern in listed)]
    print(f"{len(passed)} pass on PyMongo's client, and {len(passed) - len(differing)} of those on greenpool's.")
    print(f"{sum(direct)} commands took the direct path, in {sum(map(bool, direct))} tests.")
    for name in differing:
        print("  UNEXPECTED" if name in unlisted else "  listed in the docs", name)
    if not any(direct):
        print("The direct path was not tested. Is this release of PyMongo in its VERIFIED list?")
    sys.exit(1 if unlisted or not passed or not any(direct) else 0)


main()
