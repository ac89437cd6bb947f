"""`celery inspect greenpool`: the statistics of a worker's pools, those in its prefork children included."""

import _socket
import atexit
import contextlib
import dataclasses
import json
import os
import shutil
import signal
import socket
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from celery.utils.collections import AttributeDict
from celery.worker.control import inspect_command

from greenpool.frameworks import pools
from greenpool.runtime import monotonic, thread

Figures = Mapping[str, Mapping[str, int]]

PATIENCE = 0.5  # for all children together; `celery inspect` itself waits for one second

# Names a private folder, with a socket for each child. A child that is spawned inherits only the environment.
_FOLDER = "GREENPOOL_CELERY_SOCKETS"


def register() -> None:
    inspect_command(name="greenpool", help="Statistics of greenpool's connection pools.")(_report)


def _report(state: AttributeDict) -> dict[str, object]:
    own = os.getpid()
    children = [pid for pid in state.consumer.pool.info.get("processes", ()) if pid != own]
    processes = {own: _read_own(), **_ask(children)}
    return {
        "pools": _sum(each for figures in processes.values() for each in figures.items()),
        "processes": {str(pid): figures for pid, figures in processes.items()},
        "not_covered": [pid for pid in children if pid not in processes],
    }


def _read_own() -> Figures:
    return _sum((pool.name, dataclasses.asdict(pool.stats())) for pool in pools())


def _sum(named: Iterable[tuple[str, Mapping[str, int]]]) -> Figures:
    """By name, because keys differ between processes."""
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, figures in named:
        totals[name].update(figures)
    return {name: dict(figures) for name, figures in totals.items()}


def _address(pid: int) -> str:
    return os.path.join(os.environ[_FOLDER], str(pid))


def expect_children() -> None:
    folder = os.environ[_FOLDER] = tempfile.mkdtemp(prefix="greenpool-")
    atexit.register(_remove, folder, os.getpid())


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _ask(children: list[int]) -> dict[int, Figures]:
    """All are asked before any is waited for, so one that is stuck costs the others nothing."""
    deadline = monotonic() + PATIENCE
    lines, answers = {}, {}
    with contextlib.ExitStack() as stack:
        for pid in children:
            line = stack.enter_context(socket.socket(socket.AF_UNIX))
            line.setblocking(False)
            with contextlib.suppress(OSError, KeyError):
                line.connect(_address(pid))
                lines[pid] = line
        for pid, line in lines.items():
            line.settimeout(max(deadline - monotonic(), 0.001))
            with contextlib.suppress(OSError, ValueError):
                answers[pid] = json.loads(b"".join(iter(partial(line.recv, 1 << 16), b"")))
    return answers


def answer_parent() -> None:
    """In a child: answer from a native thread, which tasks neither pay for nor hold up."""
    if _FOLDER not in os.environ:
        return
    listener = _socket.socket(socket.AF_UNIX)
    listener.settimeout(None)
    try:
        _forget_dead_children()
        listener.bind(_address(os.getpid()))
        listener.listen()
    except OSError:
        listener.close()  # the reply lists this child as not covered
    else:
        thread.start_new_thread(_serve, (listener,))


def _forget_dead_children() -> None:
    for pid in map(int, os.listdir(os.environ[_FOLDER])):
        if pid == os.getpid() or not _is_running(pid):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(_address(pid))


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _serve(listener: Any) -> None:
    # A time limit's signal must reach the thread that runs the task, to break its wait.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with contextlib.suppress(OSError):
        while True:
            descriptor, _ = listener._accept()
            with contextlib.suppress(OSError), open(descriptor, "wb") as line:
                line.write(json.dumps(_read_own()).encode())
