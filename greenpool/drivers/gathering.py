"""Calls that greenlets make side by side, and that one background sender carries out together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

from greenlet import GreenletExit, getcurrent, greenlet

from greenpool.runtime import HubContext, after_fork, monotonic, records

PENDING = object()
"""The outcome of a call that has none yet."""
ALONE = object()
"""The outcome that tells a caller to go the ordinary way."""

_UNSTARTED_AFTER = 0.1


class _Deserted(BaseException):
    """Thrown into a sender whose callers have all given up."""


class Call:
    """One caller's operation. The caller parks on `waiter` until there is an `outcome`."""

    outcome: object = PENDING
    waiter: object


C = TypeVar("C", bound=Call)


class Gathering(Generic[C]):
    """Calls and their sender.

    - It belongs to one hub, and nothing yields in the middle of a change to it.
    - No caller does its I/O, so interrupting a caller only withdraws that call.
    - However the sender ends, every call that is left gets an outcome.
    """

    _spawned_at: float | None = None

    def __init__(self, hub: HubContext) -> None:
        self.hub = hub
        self.calls: dict[C, None] = {}  # those that wait for an outcome, oldest first
        self.has_sender = False
        self.sender: greenlet | None = None  # once it has begun

    # What a driver fills in.

    def serve(self) -> None:
        """The sender's work: send the calls that are left, and answer them."""
        raise NotImplementedError

    def seal(self) -> None:
        """Let no more calls join. It may be called again."""
        raise NotImplementedError

    def last_word(self) -> object:
        """The outcome of the calls that the sender has left unanswered."""
        raise NotImplementedError

    # In the callers.

    def start_sender(self) -> None:
        """It runs after the greenlets that are ready now."""
        records(_UnderWay)[self.dismiss] = self.hub
        self.hub.watch(self)
        self.hub.spawn(self._run)
        self._spawned_at, self.has_sender = monotonic(), True

    def withdraw(self, call: C) -> None:
        if call in self.calls:
            del self.calls[call]
            if not self.calls:
                self._end()
                if self.sender is not None and not self.hub.forked:
                    self.hub.runtime.interrupt(self.sender, _Deserted())

    # In the sender.

    def _run(self) -> None:
        if self.sender is not None:
            return
        try:
            try:
                self.sender = getcurrent()
                if self.calls:
                    self.serve()
            finally:
                self.dismiss()
        except (_Deserted, GreenletExit):
            pass

    def answer(self, call: C, outcome: object) -> None:
        if call in self.calls:
            self.hub.runtime.wake(call.waiter)
            call.outcome = outcome
            del self.calls[call]

    def answer_all(self, outcome: object) -> None:
        for call in list(self.calls):
            self.answer(call, outcome)

    def dismiss(self) -> None:
        """Nothing more will be sent or heard. Tell whoever still waits."""
        self.seal()
        if self.calls:
            self.answer_all(self.last_word())
        self._end()

    def _end(self) -> None:
        self.seal()
        records(_UnderWay).pop(self.dismiss, None)
        self.hub.watched.pop(self, None)

    # In the housekeeper.

    def tick(self, now: float) -> bool:
        """A signal handler can raise in a sender before it has begun, or while it cleans up."""
        if self.hub.is_dead():
            self._end()
            return False
        if self.sender is not None and self.sender.dead:
            self.dismiss()
        elif self.sender is None and now - (self._spawned_at or now) > _UNSTARTED_AFTER:
            self.start_sender()
        return bool(self.calls)


def pass_turn(hub: HubContext) -> None:
    """Let every greenlet that is ready run first."""
    runtime = hub.runtime
    waiter = runtime.waiter()
    runtime.wake(waiter)
    runtime.park(waiter, None, False)


class _UnderWay(dict[Callable[[], None], HubContext]):
    """The `dismiss` of each gathering that has a sender."""


def _dismiss_parents_callers() -> None:
    """A sender that had not begun at the fork never runs in the child, so nothing else would wake them."""
    for dismiss, hub in list(records(_UnderWay).items()):
        if hub.is_here():
            dismiss()
    records(_UnderWay).clear()


after_fork(_dismiss_parents_callers)
