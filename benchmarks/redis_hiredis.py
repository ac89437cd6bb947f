"""`redis_commands` with hiredis, which is installed apart so that nothing else starts to use it."""

import os
import subprocess
import sys

from tools.programs import CACHE

FOLDER = CACHE / "hiredis"

if __name__ == "__main__":
    if not FOLDER.exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", FOLDER, "hiredis"], check=True)
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(FOLDER)]))
    command = [sys.executable, "-m", "benchmarks.redis_commands", "--hiredis", *sys.argv[1:]]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, check=True)
