"""The records that a queue keeps: the hooks of its connections, its slots, and the checkouts of them."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from traceback import StackSummary
from typing import Any

from greenlet import greenlet

from greenpool._runtime.state import GreenletState, OpenScope
from greenpool.errors import ErrorTypes
from greenpool.settings import UNLIMITED


class State(enum.Enum):
    OPENING = enum.auto()
    IDLE = enum.auto()
    LENT = enum.auto()
    CHECKING = enum.auto()
    RESETTING = enum.auto()
    CLOSING = enum.auto()
    LOOSE = enum.auto()  # between two states; only a signal handler that raises can leave a slot so
    GONE = enum.auto()


# Reading an enum's attribute is too slow for a lease.
OPENING, IDLE, LENT, CHECKING, RESETTING, CLOSING, LOOSE, GONE = State


class Reason(enum.Enum):
    """Why a connection is closed."""

    BROKEN = enum.auto()
    IDLE = enum.auto()
    STALE = enum.auto()
    POOL_CLOSED = enum.auto()


@dataclass(frozen=True, slots=True)
class ConnectionHooks:
    """How a queue gets and looks after its connections."""

    connect: Callable[[], object]
    close: Callable[[Any, Reason], object]
    check: Callable[[Any], object] | None = None  # may block; fails by raising or returning False
    # Never blocks. Alone, it stands for `check`. Beside one it runs at every checkout, and False calls for the check.
    probe: Callable[[Any], bool] | None = None
    reset: Callable[[Any, bool], object] | None = None  # as IDriver.reset; without it, interrupted is broken
    exclusive: bool = False  # the holder speaks on the connection itself, so a throw into it matters
    permits: bool = False  # no connections at all: nothing blocks, and nothing is counted
    capped: bool = True  # they count against `max_connections`
    pinned_by: str = "a checkout that belongs to no greenlet"  # for the text of a timeout
    errors: ErrorTypes = ErrorTypes()  # noqa: RUF009 (it is immutable)


class FatalConnectError(Exception):
    """Raised by a `connect` from an error that every waiter would meet, such as a wrong password."""


class DeferredConnectError(Exception):
    """Raised by a `connect` from an error that nobody need see while other connections are open."""


def cause_of(failure: BaseException) -> BaseException:
    """The error of a failed connect, as callers get it."""
    return (isinstance(failure, FatalConnectError | DeferredConnectError) and failure.__cause__) or failure


def can_wait(failure: BaseException, hooks: ConnectionHooks) -> bool:
    """Whether callers may wait for open connections and never see this failed connect: the server may just be full."""
    if not hooks.exclusive or isinstance(failure, FatalConnectError | DeferredConnectError):
        return isinstance(failure, DeferredConnectError)
    chain = (failure, failure.__cause__, failure.__context__)
    return not any(isinstance(each, ConnectionRefusedError) for each in chain)


@dataclass(slots=True)
class Counters:
    """What a pool has done in this process."""

    created: int = 0
    closed: int = 0
    timeouts: int = 0


class Slot:
    """One place under a queue's limit, from the start of a connect to the end of the close."""

    __slots__ = (
        *("born", "checkout", "client", "expires", "reason", "since", "state", "uses"),
        *("worker", "started", "abandoned"),
    )

    def __init__(self, now: float) -> None:
        self.client: Any = None
        self.checkout: Checkout | None = None
        self.state = LOOSE
        self.born = now
        self.since = now  # when it entered its state
        self.expires = UNLIMITED  # 0 retires it as soon as it is free
        self.uses = 0
        self.reason = Reason.STALE
        self.worker: greenlet | None = None
        self.started = 0.0  # its job, in the hub's running time
        self.abandoned = False  # its job is given up, but the worker has not returned yet


class Checkout:
    """One request for a slot: it waits, holds the slot, and ends. It is never used again.

    Its holder may set `interrupted` and `broken`. The rest is the queue's to write.
    """

    # `acquire` sets these. A constructor would cost a lease a tenth more, and so would defaults on the class.
    __slots__ = (
        *("queue", "owner", "since", "throws", "slot", "interrupted", "broken", "origin"),
        *("waiter", "error", "deadline"),
    )

    queue: object
    owner: GreenletState
    since: float
    throws: int  # the owner's count when it got the connection
    slot: Slot | None
    interrupted: bool
    broken: bool
    waiter: object | None  # set until its owner has run on with the connection
    origin: StackSummary | None
    error: BaseException | None  # only once it has waited
    deadline: float  # likewise; finite if the housekeeper, not a timer of its own, ends the wait
    is_lease = False

    def scope_ended(self, scope: OpenScope, interrupted: bool, inline: bool) -> None:
        """As in `Held`. Unless its kind says otherwise, a checkout outlasts every scope."""

    def owner_ended(self, interrupted: bool) -> None:
        raise NotImplementedError
