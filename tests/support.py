"""One way to start, stop and wait for concurrent work, whichever runtime this process has."""

import ctypes
import itertools
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path
from unittest import mock

import pytest

from greenpool._runtime import forks
from greenpool.runtime import patched_runtime
from greenpool.testing import tasks
from greenpool.testing.tasks import PATIENCE, Interruption, eventually, until_stats
from tools.census import greenlets, sockets

ROOT = Path(__file__).resolve().parent.parent
RUNTIME = patched_runtime()
GREEN = RUNTIME != "threads"

if RUNTIME == "gevent":
    from gevent import Timeout, get_hub
    from gevent import sleep as pause
    from gevent import spawn as spawn_linked
    from gevent import spawn_raw as spawn_raw

    def call_soon(function, *args):
        get_hub().loop.run_callback(function, *args)

elif RUNTIME == "eventlet":
    from eventlet import Timeout, hubs
    from eventlet import sleep as pause
    from eventlet import spawn as spawn_linked
    from eventlet import spawn_n as spawn_raw

    def call_soon(function, *args):
        hubs.get_hub().schedule_call_global(0, function, *args)

else:
    Timeout = spawn_raw = call_soon = None
    pause = time.sleep

    def spawn_linked(function):
        thread = threading.Thread(target=function, daemon=True)
        thread.start()
        return thread


__all__ = ["Interruption", "Timeout", "call_soon", "eventually", "pause", "spawn_linked", "spawn_raw", "until_stats"]


class Task(tasks.Task):
    """Started as an application starts its own."""

    spawn = staticmethod(spawn_linked)


def run_all(count, function, timeout=60):
    return [task.result(timeout) for task in [Task(function, number) for number in range(count)]]


class Holding(Task):
    """A task that takes a lease and keeps it until `finish`."""

    def __init__(self, pool, use=lambda client: client):
        self._go_on, held = threading.Event(), threading.Event()

        def hold():
            with pool.lease() as client:
                self.client = use(client)
                held.set()
                self._go_on.wait(PATIENCE * 3)

        super().__init__(hold)
        assert held.wait(PATIENCE), self.error

    def finish(self):
        self._go_on.set()
        self.result()


def lease_once(pool, **options):
    with pool.lease(**options) as client:
        return client


def queue_up(pool, function=lease_once):
    """Start a task, and return once it waits in the pool's queue."""
    waiting = pool.stats().waiting
    task = Task(function, pool)
    until_stats(pool, waiting=waiting + 1)
    return task


class Connection:
    def __init__(self, number, factory):
        self.number, self.factory, self.closed = number, factory, False

    def close(self):
        assert not self.closed, "closed twice"
        self.factory.close_gate.wait(PATIENCE)
        self.closed = True
        self.factory.live.discard(self.number)


class Factory:
    """Makes connections when its gate is open, and counts those that exist or are being made."""

    def __init__(self, gated=False):
        self.gate, self.close_gate = threading.Event(), threading.Event()
        self.close_gate.set()
        if not gated:
            self.gate.set()
        self.made, self.failures, self.live, self.most_live = [], [], set(), 0
        self._numbers = itertools.count()

    def __call__(self):
        number = next(self._numbers)
        self.live.add(number)
        self.most_live = max(self.most_live, len(self.live))
        try:
            self.gate.wait(PATIENCE)
            if self.failures:
                raise self.failures.pop(0)
        except BaseException:
            self.live.discard(number)
            raise
        self.made.append(connection := Connection(number, self))
        return connection


def running():
    """How many greenlets are alive, and how many sockets are open."""
    return greenlets(), sockets()


def fork_without_hooks():
    """As uWSGI forks: greenpool is not told."""
    if GREEN:
        return ctypes.PyDLL(None).fork()
    # Beside a thread that waits for the GIL, a bare fork can hang the child. So Python is told, and greenpool is not.
    with mock.patch.object(forks, "check_fork"):
        if not (child := os.fork()):
            forks.native.LOCK.release()
    return child


def run_program(source, *arguments, runtime=RUNTIME, timeout=90):
    """Run `source` in a new interpreter that `runtime` has patched. It must succeed, and print no error."""
    prelude = f"import tools.runtimes; tools.runtimes.patch({runtime!r})\n"
    finished = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", prelude + textwrap.dedent(source), *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, "PYTHONFAULTHANDLER": "1"},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert (finished.returncode, finished.stderr) == (0, ""), finished.stdout + finished.stderr
    return finished.stdout


green = pytest.mark.green
