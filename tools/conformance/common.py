"""What the runs of PyMongo's and redis-py's tests share."""

import os
import socket
import subprocess
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

from tools.programs import CACHE

ROOT = CACHE.parent
FOLDER = CACHE / "conformance"
PYTEST_OPTIONS = (
    *("-c", os.devnull, "--rootdir", ".", "-p", "no:cacheprovider"),
    *("--timeout", "120", "-W", "ignore", "--tb=short"),
)


def download(project: str, tests: str) -> Path:
    """The installed release's source. Only its folder of `tests`, so that they import what is installed."""
    name = f"{project}-{version(project)}"
    if not (FOLDER / name).exists():
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", project]
        subprocess.run([*pip, "--dest", FOLDER, name.replace("-", "==")], check=True)
        with tarfile.open(FOLDER / f"{name}.tar.gz") as archive:
            members = [each for each in archive if each.name.startswith(f"{name}/{tests}/")]
            archive.extractall(FOLDER, members, filter="data")
    return FOLDER / name


def read_outcomes(report: Path) -> dict[str, str]:
    outcomes = {}
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"{case.attrib['classname'].rpartition('.')[2]}.{case.attrib['name']}"
        outcomes[name] = next((each.tag for each in case if each.tag in ("failure", "error", "skipped")), "passed")
    return outcomes


def confine_to(own: tuple[str, int]) -> None:
    """Some of the tests name other hosts. They fail on both clients, and so are left out of the comparison."""
    resolve = socket.getaddrinfo

    def getaddrinfo(host, port=None, *args, **kwargs):
        if (host, port) != own:
            raise socket.gaierror(socket.EAI_NONAME, "not the conformance run's own server")
        return resolve(host, port, *args, **kwargs)

    socket.getaddrinfo = socket.gethostbyname = getaddrinfo
