"""The records that a lane keeps: its source of connections, its slots, and the claims on them."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from traceback import StackSummary
from typing import TYPE_CHECKING, Any

from greenlet import greenlet

from greenpool.errors import PoolClosed, PoolFull, PoolTimeout
from greenpool.settings import UNLIMITED

if TYPE_CHECKING:
    from greenpool.holders import Holder
    from greenpool.lane import Lane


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
class Source:
    """How a lane gets and looks after its connections."""

    connect: Callable[[], Any]
    close: Callable[[Any, Reason], object]
    check: Callable[[Any], object] | None = None  # may block; fails by raising or returning False
    probe: Callable[[Any], bool] | None = None  # a check that never blocks, so it needs no worker
    reset: Callable[[Any, bool], object] | None = None  # as IDriver.reset; without it, interrupted is broken
    exclusive: bool = True  # the holder speaks on the connection itself, so a throw into it matters
    permits: bool = False  # no connections at all: nothing blocks, and nothing is counted
    budgeted: bool = True
    timeout_error: type[PoolTimeout] = PoolTimeout
    full_error: type[PoolFull] = PoolFull
    closed_error: type[PoolClosed] = PoolClosed


class Refused(Exception):
    """Raised by a `connect` from an error that every waiter would meet, such as a wrong password."""


class Postponed(Exception):
    """Raised by a `connect` from an error that nobody need see while other connections are open."""


class Slot:
    """One place under a lane's limit, from the start of a connect to the end of the close."""

    __slots__ = (
        "born",
        "claim",
        "client",
        "deadline",
        "expires",
        "lane",
        "reason",
        "since",
        "state",
        "uses",
        "worker",
    )

    def __init__(self, lane: Lane, now: float) -> None:
        self.lane = lane
        self.client: Any = None
        self.claim: Claim | None = None
        self.state = LOOSE
        self.born = now
        self.since = now  # when it entered its state
        self.expires = UNLIMITED  # 0 retires it as soon as it is free
        self.uses = 0
        self.reason = Reason.STALE
        self.worker: greenlet | None = None
        self.deadline = UNLIMITED  # for its worker


class Claim:
    """One request for a slot: it waits, holds the slot, and ends. It is never used again."""

    # `Lane.take` sets these. A constructor would cost a lease a tenth more, and so would defaults on the class.
    __slots__ = (
        *("lane", "holder", "key", "depth", "since", "throws", "slot", "interrupted", "broken", "origin"),
        *("waiter", "error", "deadline"),
    )

    lane: Lane
    holder: Holder
    key: object  # what the holder files it under; never the claim itself, or only the collector could free it
    depth: int  # how many scopes were open when it was made
    since: float
    throws: int  # the holder's count when it got the connection
    slot: Slot | None
    interrupted: bool
    broken: bool
    waiter: Any  # set until its holder has run on with the connection
    origin: StackSummary | None
    error: BaseException | None  # only once it has waited
    deadline: float  # likewise; finite if the janitor, not a timer of its own, ends the wait
    is_lease = False

    def end(self, interrupted: bool, inline: bool = True) -> None:
        """End it from outside: its scope or its holder has ended."""
        if interrupted:
            self.interrupted = True
        self.lane.give_back(self, inline)
