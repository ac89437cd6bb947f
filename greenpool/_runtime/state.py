"""What greenpool knows about each greenlet."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from traceback import walk_tb
from typing import Any, Protocol

from greenlet import getcurrent, greenlet

from greenpool._runtime.hub import HubContext, current_hub
from greenpool._runtime.native import thread_id
from greenpool._runtime.sites import Site, signal_handlers


class OpenScope:
    """A unit of work in one greenlet."""

    __slots__ = ("covers_greenlet", "site")

    site: Site | None  # None if no `with` statement bounds it
    covers_greenlet: bool  # while it is suspended, if no other scope is running


class Held(Protocol):
    """A checkout, as its greenlet sees it."""

    def scope_ended(self, scope: OpenScope, interrupted: bool, inline: bool) -> None:
        """One of the greenlet's scopes has ended, which may or may not be its own."""

    def owner_ended(self, interrupted: bool) -> None:
        """The greenlet has ended. Never blocks."""


class GreenletState:
    """One greenlet's checkouts and scopes. It is stored on the greenlet, so children inherit nothing."""

    __slots__ = (
        *("attached", "checkouts", "ended_well", "failed", "greenlet", "hub", "is_listening"),
        *("refusals", "scopes", "thread", "throws"),
    )

    def __init__(self, owner: greenlet | None) -> None:
        # Weak, so that a suspended greenlet that nobody can resume is still collected.
        self.greenlet: Callable[[], greenlet | None] = _nobody if owner is None else weakref.ref(owner)
        self.hub: HubContext | None = None
        self.checkouts: dict[Held, None] = {}
        self.scopes: list[OpenScope] = []  # in the order of their opening
        self.throws = 0
        self.refusals = 0  # how often a pool has had no room for it; frameworks swallow the errors
        self.ended_well = False
        self.failed = False  # neither holds where its end could not be seen
        self.is_listening = False
        self.thread = 0
        self.attached: dict[object, Any] | None = None  # drivers' own records, each under a key of its own

    def find_hub(self) -> HubContext:
        """Only the greenlet itself may call this."""
        hub = self.hub
        if hub is None or hub.left:
            hub = self.hub = current_hub()
            self.thread = hub.thread or thread_id()
        return hub

    def has_ended(self) -> bool:
        owner = self.greenlet()
        return self.greenlet is not _nobody and (owner is None or owner.dead)

    def was_interrupted_by(self, error: Exception, earlier_throws: int) -> bool:
        """Whether `error` was thrown in or came from a signal handler, and so is no failure of the code it left."""
        handlers = signal_handlers()
        frames = walk_tb(error.__traceback__)
        return self.throws != earlier_throws or any(frame.f_code in handlers for frame, _ in frames)

    def note_throw(self, origin: greenlet) -> None:
        expiring = self.hub and self.hub.expiring
        if not (expiring and self.checkouts and expiring.is_expired_wait(origin)):
            self.throws += 1

    def note_end(self, ended: greenlet, raised: bool) -> None:
        if self.hub is not None and (self.checkouts or self.attached):
            self.failed = raised or self.hub.runtime.failed(ended)
            self.ended_well = not self.failed
            if self.checkouts:
                self.hub.soon(self.release_all)

    def watch_end(self) -> None:
        """Have its end seen at once, and how it came about, if it has checkouts or attached records by then."""
        self.find_hub().trace(deaths=True)

    def release_all(self) -> None:
        """Take back what a greenlet held when it ended."""
        for checkout in list(self.checkouts):
            checkout.owner_ended(not self.ended_well)

    def release_scope(self, scope: OpenScope, interrupted: bool, inline: bool = True) -> None:
        """End the checkouts that belong to `scope`."""
        due = list(self.checkouts)
        try:
            while due:
                due.pop().scope_ended(scope, interrupted, inline)
        except BaseException:
            # An interrupted reset must not strand the others, and the caller should not wait for them.
            for checkout in due:
                checkout.scope_ended(scope, interrupted, False)
            raise


def _nobody() -> None:
    """Stands for the greenlet of a state that belongs to none, and so never ends."""


def current_state() -> GreenletState:
    owner = getcurrent()
    state: GreenletState | None = getattr(owner, "_greenpool_state", None)
    if state is None:
        state = vars(owner)["_greenpool_state"] = GreenletState(owner)
    return state
