"""What greenpool knows about each greenlet."""

from __future__ import annotations

import signal
import weakref
from collections.abc import Callable
from traceback import walk_tb
from typing import TYPE_CHECKING, Any

from greenlet import getcurrent, greenlet

if TYPE_CHECKING:
    from greenpool.home import Home
    from greenpool.slots import Claim


class Holder:
    """One greenlet's claims and scopes. It is stored on the greenlet, so children inherit nothing."""

    __slots__ = (
        "claims",
        "depth",
        "ended_well",
        "generators",
        "greenlet",
        "home",
        "is_listening",
        "refusals",
        "thread",
        "throws",
        "transactions",
    )

    def __init__(self, owner: greenlet) -> None:
        # Weak, so that a suspended greenlet that nobody can resume is still collected.
        self.greenlet: Callable[[], greenlet | None] = weakref.ref(owner)
        self.home: Home | None = None
        self.claims: dict[object, Claim] = {}
        self.depth = 0
        # By depth, the scopes that generators have opened. None stands for one that ended before those inside it.
        self.generators: dict[int, object] | None = None
        self.throws = 0
        self.refusals = 0  # how often a pool has had no room for it; frameworks swallow the errors
        self.ended_well = False
        self.is_listening = False
        self.thread = 0
        self.transactions: tuple[Any, ...] = ()  # a driver's records of those that it has worked in lately

    def has_ended(self) -> bool:
        owner = self.greenlet()
        return owner is None or owner.dead

    def was_interrupted_by(self, error: Exception, earlier_throws: int) -> bool:
        """Whether `error` was thrown in or came from a signal handler, and so is no failure of the code it left."""
        handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
        frames = walk_tb(error.__traceback__)
        return self.throws != earlier_throws or any(frame.f_code in handlers for frame, _ in frames)

    def end_claims(self, above: int, interrupted: bool, inline: bool = True) -> None:
        """End every claim that was made in more than `above` scopes."""
        due = [claim for claim in self.claims.values() if claim.depth > above]
        try:
            while due:
                due.pop().end(interrupted, inline)
        except BaseException:
            # An interrupted reset must not strand the others, and the caller should not wait for them.
            for claim in due:
                claim.end(interrupted, inline=False)
            raise

    def bury(self) -> None:
        """Take back what a greenlet held when it ended."""
        for claim in list(self.claims.values()):
            claim.end(not self.ended_well, inline=False)


def current_holder() -> Holder:
    owner: Any = getcurrent()
    holder: Holder | None = getattr(owner, "_greenpool_holder", None)
    if holder is None:
        holder = owner._greenpool_holder = Holder(owner)
    return holder
