"""Loads an HTTP server with wrk."""

import re
import shutil
import subprocess

from benchmarks.harness import QUICK

_MILLISECONDS = {"us": 0.001, "ms": 1, "s": 1000, "m": 60_000}


def load(url: str, connections: int, seconds: int = 2) -> dict[str, float]:
    """Requests a second, and the 99th percentile in milliseconds. A failed request spoils the run."""
    if shutil.which("wrk") is None:
        raise SystemExit("this benchmark needs wrk on PATH")
    options = ["-t1", f"-c{connections}", f"-d{1 if QUICK else seconds}s", "--timeout=60s", "--latency"]
    report = subprocess.run(["wrk", *options, url], capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(f"some requests failed:\n{report}")
    figure, unit = re.search(r"99%\s+([\d.]+)(\w+)", report).groups()
    return {
        "rate": float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1]),
        "p99": float(figure) * _MILLISECONDS[unit],
    }
