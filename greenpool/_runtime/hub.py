"""Where connections live: in one hub, or among all the threads of an unpatched process."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

from greenlet import GreenletExit, getcurrent, gettrace, greenlet

from greenpool._runtime import native, plugins, tracing
from greenpool._runtime.forks import UNFORKED, after_fork, check_fork
from greenpool._runtime.interfaces import IDescriptorWaits, IExpiringWaits, IRuntime
from greenpool._runtime.native import LOCK, is_locked, monotonic, thread_id
from greenpool.settings import UNLIMITED

TICK = 0.1
SWEEP = 0.5
LATE = 0.1  # a tick that is later than this shows that the hub could not run

log = logging.getLogger("greenpool")


class Watched(Protocol):
    def tick(self, now: float) -> bool:
        """Called every `TICK` until it returns False. Never blocks."""


class Maintained(Protocol):
    due: float

    def tend(self, now: float) -> None:
        """Called in the first sweep after `due`. Never blocks."""

    def evict(self) -> None:
        """Give up every connection, once it is free. The hub is being left."""

    def forget(self) -> None:
        """In a forked child: let go of everything, and touch none of the parent's sockets."""


def root_of(member: greenlet) -> greenlet:
    """The main greenlet of its thread."""
    while member.parent is not None:
        member = member.parent
    return member


class HubContext:
    """A runtime, and the one housekeeper that does the timed work for everything that lives on it."""

    def __init__(self, runtime_name: str, runtime: IRuntime) -> None:
        self.runtime_name = runtime_name
        self.runtime = runtime
        self.expiring = plugins.verified(IExpiringWaits, runtime) if IExpiringWaits.providedBy(runtime) else None
        self.waits = plugins.verified(IDescriptorWaits, runtime) if IDescriptorWaits.providedBy(runtime) else None
        self.thread = thread_id() if runtime.cooperative else None
        self.maintained: dict[Maintained, None] = {}
        self.watched: dict[Watched, None] = {}
        self._watched_from: dict[Watched, float] = {}
        self.workers: dict[greenlet, None] = {}
        self.left = False  # new work goes to another hub
        self.forked = False
        self.awaited = False  # somebody is parked who counts on the housekeeper for a deadline
        self.tracer: tracing.Trace | None = None
        self.untraced_at = -1.0  # throws before this may have gone unseen
        self._traces_deaths = False
        self._chores: deque[Callable[[], object]] = deque()
        self._housekeeper: object | None = None
        self._housekeeper_waiter: object | None = None
        self._next_tick = 0.0
        self.blocked_from = UNLIMITED  # unless the housekeeper has run by then
        self._blocked_for = 0.0
        self._root = root_of(getcurrent())

    def is_here(self) -> bool:
        # A thread that has ended passes its id on.
        return self.thread is None or (self.thread == thread_id() and not self._root.dead)

    def or_current(self) -> HubContext:
        """Where to run clean-up that needs no hub in particular. Another thread's may be idle or gone."""
        return self if self.is_here() else current_hub()

    def is_dead(self) -> bool:
        return self.thread is not None and self._root.dead

    def is_quiet(self) -> bool:
        return self._housekeeper is None and not self.workers

    def running_time(self) -> float:
        """A clock that stops while the hub cannot run: a task computes, or its thread has turned to other work."""
        with LOCK:
            return min(monotonic(), self.blocked_from) - self._blocked_for

    def _expect_housekeeper(self, within: float) -> None:
        with LOCK:
            now = monotonic()
            lost = max(now - self.blocked_from, 0)
            self._blocked_for, self.blocked_from = self._blocked_for + lost, now + within + LATE

    def wake(self, waiter: object) -> None:
        """Like `IRuntime.wake`, from any thread."""
        if self.thread is None or self.thread == thread_id():
            self.runtime.wake(waiter)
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
        check_fork()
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
        """Have a running housekeeper call `chore` within a tick. This only appends, so a finalizer may call it."""
        self._chores.append(chore)

    def soon(self, chore: Callable[[], object]) -> None:
        self._chores.append(chore)
        self.rouse()

    def when_unlocked(self, chore: Callable[[], object]) -> None:
        """Call `chore` now, or later if the caller is a finalizer that has cut into the accounting."""
        if is_locked():
            self.later(chore)
        else:
            chore()

    def watch(self, item: Watched) -> None:
        with LOCK:
            self.watched[item] = None
            self._watched_from.pop(item, None)
            if self._housekeeper is None:
                self.rouse()

    def watch_from(self, item: Watched, when: float) -> None:
        """Have `item` watched by `when`, which is a waiter's deadline and more than a sweep away."""
        self._watched_from[item] = when

    def rouse(self) -> None:
        """Start the housekeeper, or end its sleep."""
        if self.forked or not self.is_here():
            return
        with LOCK:
            if self._housekeeper is None:
                turn = object()
                self._expect_housekeeper(0)
                self.runtime.spawn(partial(self._keep_house, turn))
                self._housekeeper = turn
            elif self._housekeeper_waiter is not None:
                self.runtime.wake(self._housekeeper_waiter)
                self._housekeeper_waiter = None

    def hurry(self) -> None:
        """Bring the next tick forward to now."""
        self._next_tick = 0.0
        if self._housekeeper is not None:
            self.rouse()

    def trace(self, deaths: bool = False) -> None:
        """Start seeing throws, and perhaps deaths, in this hub, at a small cost for each switch."""
        if self.thread is not None and (self.tracer is None or deaths > self._traces_deaths):
            self.check_tracer()
            self._traces_deaths |= deaths
            self.tracer = tracing.install(self._traces_deaths)

    def check_tracer(self) -> None:
        """A later tracer need not chain to ours, and greenlet drops one in which a signal handler has raised."""
        if self.tracer is not None and gettrace() is not self.tracer and self.is_here():
            self.untraced_at = monotonic()
            self.tracer = tracing.install(self._traces_deaths)

    def leave(self) -> None:
        with LOCK:
            self.left = True
            for item in list(self.maintained):
                item.evict()

    def notice_patching(self) -> None:
        """Leave the threads' context if the process has been patched since: its sockets would block the hub."""
        if hubs.runtime_name() != self.runtime_name:
            self.leave()

    def _keep_house(self, turn: object) -> None:
        next_sweep = 0.0
        try:
            while True:
                check_fork()
                with LOCK:
                    if self.forked or self._housekeeper is not turn:
                        return
                    if not (self.maintained or self.watched or self._chores):
                        return self._rest()
                while self._chores:
                    self._chores.popleft()()
                now = monotonic()
                if now >= self._next_tick:
                    self._next_tick = now + TICK
                    self._expect_housekeeper(TICK)
                    self.check_tracer()
                    self.awaited = bool(self._watched_from)
                    self.tick(now)
                if now >= next_sweep:
                    next_sweep = now + SWEEP
                    self._sweep(now)
                with LOCK:
                    waiter = self._housekeeper_waiter = self.runtime.waiter()
                    delay = 0 if self._chores else max(self._next_tick - monotonic(), 0)
                self.runtime.park(waiter, delay, not self.awaited)
        except GreenletExit:
            self._housekeeper = None
        except BaseException as error:
            # A signal handler can raise in any greenlet. The pools must not lose their housekeeper to it.
            self._housekeeper = None
            self.rouse()
            if not isinstance(error, Exception):
                raise
            log.exception("upkeep was interrupted")

    def _rest(self) -> None:
        self._housekeeper, self.awaited = None, False
        self._expect_housekeeper(UNLIMITED)
        if self.tracer is not None:
            tracing.remove(self.tracer)
            self.tracer, self._traces_deaths = None, False

    def tick(self, now: float) -> None:
        for item in list(self.watched):
            with LOCK:
                if not item.tick(now):
                    self.watched.pop(item, None)

    def _sweep(self, now: float) -> None:
        with LOCK:
            soon = now + SWEEP + TICK
            for near in [each for each, when in self._watched_from.items() if when <= soon]:
                self.watch(near)
        for item in [each for each in list(self.maintained) if each.due <= now]:
            with LOCK:
                item.tend(now)
        if self.thread is None and not self.left:
            self.notice_patching()
        for hub in list(hubs.every):
            if hub.is_dead():
                hub.leave()
                hub.tick(now)
            if hub.left and not (hub.maintained or hub.watched):
                hubs.every.pop(hub, None)


class Hubs:
    """This process's contexts, and the choice of runtime."""

    def __init__(self) -> None:
        self.every: dict[HubContext, None] = {}
        self._local = native.thread._local()  # noqa: SLF001
        self._of_threads: HubContext | None = None
        self._chosen: str | None = None

    def runtime_name(self) -> str:
        return self._chosen or plugins.patched_runtime()

    def choose_runtime(self, name: str | None) -> None:
        if name is not None:
            plugins.runtime_class(name)
        self._chosen = name
        for hub in list(self.every):
            hub.notice_patching()

    def current(self) -> HubContext:
        """The context of the calling thread. The first call chooses the runtime."""
        if not UNFORKED[0]:
            check_fork()
        hub: HubContext | None = getattr(self._local, "hub", None)
        if hub is not None and not hub.left:
            return hub
        name, shared = self.runtime_name(), self._of_threads
        if shared is not None and not shared.left:
            if shared.runtime_name == name:
                return shared
            shared.leave()
        hub = HubContext(name, plugins.verified(IRuntime, plugins.runtime_class(name)()))
        with LOCK:
            if hub.thread is not None:
                self._local.hub = hub
            elif self._of_threads is None or self._of_threads.left:
                self._of_threads = hub
            else:
                return self._of_threads
            self.every[hub] = None
        return hub

    def forget(self) -> None:
        for hub in list(self.every):
            hub.left = hub.forked = True
            for item in list(hub.maintained):
                item.forget()
            if hub.is_here():
                hub.runtime.after_fork()
        self.every.clear()


hubs = Hubs()
current_hub = hubs.current
after_fork(hubs.forget)
