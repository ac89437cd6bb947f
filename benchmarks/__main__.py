"""`python -m benchmarks [NAME ...] [--quick]`: runs them one by one, then writes the docs' tables and plots."""

import subprocess
import sys
import time

from benchmarks import publishing
from benchmarks.harness import QUICK

NAMES = (
    "leases",
    "client",
    "batching",
    "wsgi",
    "celery_tasks",
    "tenants",
    "recovery",
    "redis_commands",
    "redis_hiredis",
    "sql_leases",
    "frameworks",
)

chosen = [name for name in sys.argv[1:] if name != "--quick"] or NAMES
if unknown := set(chosen) - set(NAMES):
    sys.exit(f"unknown benchmark {', '.join(sorted(unknown))}; there are {', '.join(NAMES)}")
started = time.monotonic()
for number, name in enumerate(chosen, 1):
    print(f"[{number}/{len(chosen)}] {name}, at {time.monotonic() - started:.0f} s", file=sys.stderr)
    # Each patches in its own way, and none should inherit another's heap.
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *["--quick"] * QUICK], check=True)
if not QUICK:
    publishing.publish()
