"""Homes: where connections live. Each hub is one, and all the threads of an unpatched process are one."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, Protocol

from greenlet import GreenletExit, getcurrent, greenlet

from greenpool import native, plugins
from greenpool.holders import Holder, current_holder
from greenpool.interfaces import IRuntime
from greenpool.native import LOCK, thread_id
from greenpool.tracing import thread_tracer

TICK = 0.1
SWEEP = 0.5

log = logging.getLogger("greenpool")


class Watched(Protocol):
    def tick(self, now: float) -> bool:
        """Called every `TICK` until it returns False. Never blocks."""


class Resident(Protocol):
    due: float

    def tend(self, now: float) -> None:
        """Called in the first sweep after `due`. Never blocks."""

    def evict(self) -> None:
        """Give up every connection, once it is free. The home is being left."""

    def forget(self) -> None:
        """In a forked child: let go of everything, and touch none of the parent's sockets."""


class Home:
    """A runtime, and the one janitor that does the timed work for everything that lives on it."""

    def __init__(self, runtime_name: str, runtime: IRuntime) -> None:
        self.runtime_name = runtime_name
        self.runtime = runtime
        self.thread = thread_id() if runtime.cooperative else None
        self.residents: dict[Resident, None] = {}
        self.watched: dict[Watched, None] = {}
        self.workers: dict[greenlet, None] = {}
        self.left = False  # new work goes to another home
        self.forked = False
        self.awaited = False  # somebody is parked who counts on the janitor for a deadline
        self.tracer_losses = 0
        self._chores: deque[Callable[[], object]] = deque()
        self._janitor: object | None = None
        self._janitor_waiter: Any = None
        self._next_tick = 0.0
        self._root = getcurrent()
        while self._root.parent is not None:
            self._root = self._root.parent

    def is_here(self) -> bool:
        # A thread that has ended passes its id on.
        return self.thread is None or (self.thread == thread_id() and not self._root.dead)

    def or_current(self) -> Home:
        """Where to run clean-up that needs no hub in particular. Another thread's may be idle or gone."""
        return self if self.is_here() else current_home()

    def is_dead(self) -> bool:
        return self.thread is not None and self._root.dead

    def is_quiet(self) -> bool:
        return self._janitor is None and not self.workers

    def wake(self, waiter: Any, urgent: bool = False) -> None:
        """Like `IRuntime.wake`, from any thread."""
        if self.thread is None or self.thread == thread_id():
            self.runtime.wake(waiter, urgent)
        else:
            self._chores.append(partial(self.runtime.wake, waiter))

    def spawn(self, work: Callable[[], object]) -> None:
        """Like `IRuntime.spawn`, from any thread. Work that has not begun at a fork stays with the parent."""
        if not self.is_here():
            self._chores.append(partial(self.spawn, work))
            return
        try:
            self.runtime.spawn(partial(self._work, work))
        except RuntimeError:
            # No thread can start inside an atexit hook, where close_all() is often called.
            self.soon(work)

    def _work(self, work: Callable[[], object]) -> None:
        if self.forked:
            return
        worker = getcurrent()
        try:
            self.workers[worker] = None
            work()
        finally:
            del self.workers[worker]

    def pause(self, seconds: float) -> None:
        self.runtime.park(self.runtime.waiter(), seconds, False)

    def later(self, chore: Callable[[], object]) -> None:
        """Have a running janitor call `chore` within a tick. This only appends, so a finalizer may call it."""
        self._chores.append(chore)

    def soon(self, chore: Callable[[], object]) -> None:
        self._chores.append(chore)
        self.rouse()

    def watch(self, item: Watched) -> None:
        self.watched[item] = None
        if self._janitor is None:
            self.rouse()

    def rouse(self) -> None:
        """Start the janitor, or end its sleep."""
        if self.forked or not self.is_here():
            return
        with LOCK:
            if self._janitor is None:
                turn = object()
                self.runtime.spawn(partial(self._keep_house, turn))
                self._janitor = turn
            elif self._janitor_waiter is not None:
                self.runtime.wake(self._janitor_waiter)
                self._janitor_waiter = None

    def hurry(self) -> None:
        """Bring the next tick forward to now."""
        self._next_tick = 0.0
        if self._janitor is not None:
            self.rouse()

    def trace(self, deaths: bool = False) -> None:
        """Start seeing throws, and perhaps deaths, in this hub, at a small cost for each switch."""
        if self.thread is not None:
            thread_tracer().install(deaths)

    def leave(self) -> None:
        with LOCK:
            self.left = True
            for resident in list(self.residents):
                resident.evict()

    def _keep_house(self, turn: object) -> None:
        next_sweep = 0.0
        try:
            while not self.forked:
                with LOCK:
                    if self._janitor is not turn:
                        return
                    if not (self.residents or self.watched or self._chores):
                        self._janitor, self.awaited = None, False
                        thread_tracer().remove()
                        return
                while self._chores:
                    self._chores.popleft()()
                now = monotonic()
                if now >= self._next_tick:
                    self._next_tick = now + TICK
                    self._tick(now)
                if now >= next_sweep:
                    next_sweep = now + SWEEP
                    self._sweep(now)
                with LOCK:
                    waiter = self._janitor_waiter = self.runtime.waiter()
                    delay = 0 if self._chores else max(self._next_tick - monotonic(), 0)
                self.runtime.park(waiter, delay, not self.awaited)
        except GreenletExit:
            self._janitor = None
        except BaseException as error:
            # A signal handler can raise in any greenlet. The pools must not lose their janitor to it.
            self._janitor = None
            self.rouse()
            if not isinstance(error, Exception):
                raise
            log.exception("upkeep was interrupted")

    def _tick(self, now: float) -> None:
        if self.thread is not None and thread_tracer().was_lost():
            self.tracer_losses += 1
            self.trace()
        self.awaited = False
        self._tick_watched(now)

    def _tick_watched(self, now: float) -> None:
        for item in list(self.watched):
            with LOCK:
                if not item.tick(now):
                    self.watched.pop(item, None)

    def _sweep(self, now: float) -> None:
        for resident in [each for each in list(self.residents) if each.due <= now]:
            with LOCK:
                resident.tend(now)
        if self.thread is None and not self.left:
            notice_patching(self)
        for home in list(homes):
            if home.is_dead():
                home.leave()
                home._tick_watched(now)
            if home.left and not (home.residents or home.watched):
                homes.pop(home, None)


homes: dict[Home, None] = {}
_local = native.thread._local()
_shared: Home | None = None
_chosen: str | None = None


def _runtime_name() -> str:
    return _chosen or plugins.patched_runtime()


def notice_patching(home: Home) -> None:
    """Leave the threads' home if the process has been patched since: its sockets would block the hub."""
    if _runtime_name() != home.runtime_name:
        home.leave()


def choose_runtime(name: str | None) -> None:
    global _chosen
    if name is not None:
        plugins.runtime_class(name)
    _chosen = name
    for home in list(homes):
        notice_patching(home)


def home_of(holder: Holder) -> Home:
    """The home of the calling greenlet, whose holder this is. The first call chooses the runtime."""
    home = holder.home
    if home is None or home.left:
        home = getattr(_local, "home", None)
        if home is None or home.left:
            home = _settle()
        holder.home, holder.thread = home, home.thread or thread_id()
    return home


def current_home() -> Home:
    return home_of(current_holder())


def _settle() -> Home:
    global _shared
    name = _runtime_name()
    if _shared is not None and not _shared.left:
        if _shared.runtime_name == name:
            return _shared
        _shared.leave()
    home = Home(name, plugins.verified(IRuntime, plugins.runtime_class(name)()))
    with LOCK:
        if home.thread is not None:
            _local.home = home
        elif _shared is None or _shared.left:
            _shared = home
        else:
            return _shared
        homes[home] = None
    return home
