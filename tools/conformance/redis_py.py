"""`python -m tools.conformance.redis_py [pytest arguments]`. Fails on a difference that docs/redis.md does not list.

The tests run as they are written, which is mostly on a single-connection client, and again on a client that
borrows a connection for each command. In that run every quick command of ours goes through a pipelining sender.
"""

import os
import re
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

from tools.conformance.common import FOLDER, ROOT, download, read_outcomes
from tools.servers import Redis

SUITES = ("commands", "pipeline", "pubsub", "lock", "scripting")


def run(source: Path, client: str, way: str) -> dict[str, str]:
    report, log = FOLDER / f"redis-{client}-{way}.xml", FOLDER / f"redis-{client}-{way}.log"
    print(f"Running on the {client} client, {way}; the output goes to {log.relative_to(ROOT)}", flush=True)
    report.unlink(missing_ok=True)
    server = Redis("--hz", "100", "--enable-debug-command", "local")
    server.arguments += ("--dir", str(server.folder))
    with server, log.open("w") as output:
        runner = [sys.executable, "-m", "tools.conformance.redis_runner", client, way, str(server.port)]
        subprocess.run(
            [*runner, f"--junitxml={report}", *(f"tests/test_{suite}.py" for suite in SUITES), *sys.argv[1:]],
            cwd=source,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    return read_outcomes(report)


def main() -> None:
    source, agrees = download("redis", "tests"), True
    listed = re.findall(r"`(test_[\w*]+)`", (ROOT / "docs" / "redis.md").read_text())
    for way in ("single", "pooled"):
        theirs, ours = run(source, "redis-py", way), run(source, "greenpool", way)
        passed = [name for name, outcome in theirs.items() if outcome == "passed"]
        differing = [name for name in passed if ours.get(name) != "passed"]
        print(f"{len(passed)} pass on redis-py's client, and {len(passed) - len(differing)} of those on greenpool's.")
        for name in differing:
            is_listed = any(fnmatch(name.partition(".")[2].partition("[")[0], pattern) for pattern in listed)
            print("  listed in the docs" if is_listed else "  UNEXPECTED", name)
            agrees &= is_listed
        agrees &= bool(passed)
    sys.exit(not agrees)


if __name__ == "__main__":
    main()
