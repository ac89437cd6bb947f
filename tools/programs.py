"""Finds a server program on PATH, or installs conda-forge's build of it into an ignored folder."""

import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path(__file__).resolve().parent.parent / ".cache"
PACKAGES = {
    "mongod": "mongodb 8.0.*",
    "mongos": "mongodb 8.0.*",
    "postgres": "postgresql",
    "redis-server": "redis-server",
}


def find(program: str) -> str:
    if on_path := shutil.which(program):
        return on_path
    return find_in(CACHE / PACKAGES[program].split()[0], program)


def find_in(prefix: Path, program: str) -> str:
    package = PACKAGES[program]
    prefix.parent.mkdir(exist_ok=True)
    if not (prefix / "installed").exists():
        with open(prefix.parent / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (prefix / "installed").exists():
                print(f"Installing {package} from conda-forge into {prefix}", file=sys.stderr)
                # In a process of its own, because the installer's asyncio does not mix with monkey-patching.
                subprocess.run([sys.executable, __file__, package, str(prefix)], check=True)
    return str(prefix / "bin" / program)


async def install(package: str, prefix: Path) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
    (prefix / "installed").touch()


if __name__ == "__main__":
    import asyncio
    import os

    asyncio.run(install(sys.argv[1], Path(sys.argv[2])))
    os._exit(0)  # the installer's native threads can crash an ordinary interpreter shutdown
