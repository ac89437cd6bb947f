"""A greenlet's hold on a pool, and the proxy that stands for it."""

from __future__ import annotations

import sys
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from greenlet import getcurrent

from greenpool import forking, sites
from greenpool.holders import current_holder
from greenpool.lane import Asleep
from greenpool.native import LOCK
from greenpool.slots import Claim

if TYPE_CHECKING:
    from greenpool.pool import Pool

T_co = TypeVar("T_co", covariant=True)


class Lease(Claim, Generic[T_co]):
    """The context manager that `Pool.lease()` returns. Use each one once."""

    __slots__ = ("blocks", "from_current", "pool", "shared", "site", "timeout")

    is_lease = True
    pool: Pool[Any]
    timeout: float | None
    blocks: int  # `with` blocks that share it, and one more while `current()` has it; -1 until it is entered
    from_current: bool
    shared: Lease[Any] | None  # the outer lease that this block stands on

    def __enter__(self) -> T_co:
        if self.blocks != -1:
            raise RuntimeError("this lease has been used; call pool.lease() for each block")
        forking.check()
        self.blocks = 1
        self.shared = None
        self.site = None if self.from_current else sites.locate(sys._getframe(1 if type(self) is Lease else 2))
        client: T_co
        holder: Any = getattr(getcurrent(), "_greenpool_holder", None) or current_holder()
        branch = self.pool._branches.get(holder.home)
        while True:
            lane = (branch or self.pool._branch(holder)).lane
            if holder.claims and (held := joinable(holder, lane)) and (slot := held.slot) is not None:
                self.shared = slot.claim
                slot.claim.blocks += 1
                client = slot.client
                return client
            try:
                client = lane.take(self, holder, id(self) if lane in holder.claims else lane, self.timeout)
            except Asleep:
                branch = None
            else:
                return client

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.site = None
        lease = self if self.shared is None else self.shared
        if kind is not None:
            lease.interrupted = True
        lease.blocks -= 1
        if lease.blocks:
            return
        if kind is not GeneratorExit:
            lease.lane.give_back(lease)
        elif LOCK._is_owned():  # type: ignore[attr-defined]
            # The collector is closing a generator, in the middle of some other accounting.
            lease.lane.home.later(lambda: lease.blocks or lease.end(True, inline=False))
        else:
            lease.lane.give_back(lease, inline=False)

    def end_current(self) -> None:
        """`current()` lets go. Blocks that are still open keep the connection."""
        self.from_current = False
        Lease.__exit__(self, None, None, None)

    def end(self, interrupted: bool, inline: bool = True) -> None:
        if sites.can_suspend(self.site) and not inline:
            return  # another thread may yet leave it
        # A block that is still open, in a suspended generator say, may yet use the connection.
        if self.blocks > self.from_current:
            self.broken = True
        super().end(interrupted, inline)


def joinable(holder: Any, lane: object) -> Any:
    """The lease that the caller runs inside."""
    for claim in holder.claims.values():
        if claim.lane is lane and (claim.site is None or sites.is_running(claim.site)):
            return claim
    return None


class Proxy:
    """Stands for the calling greenlet's `current()` client."""

    __slots__ = ("_greenpool_pool",)

    def __init__(self, pool: Pool[Any]) -> None:
        object.__setattr__(self, "_greenpool_pool", pool)

    def __getattr__(self, name: str) -> Any:
        # Test runners, debuggers and Celery's discovery ask every global for such names.
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        return getattr(self._greenpool_pool.current(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._greenpool_pool.current(), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._greenpool_pool.current(), name)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<client of {self._greenpool_pool.name}>"


def _forward(name: str) -> None:
    def method(self: Proxy, *args: Any, **kwargs: Any) -> Any:
        client = self._greenpool_pool.current()
        if not hasattr(type(client), name):
            raise TypeError(f"{type(client).__name__} has no {name}")
        return getattr(client, name)(*args, **kwargs)

    setattr(Proxy, name, method)


for _name in ("call", "contains", "delitem", "enter", "exit", "getitem", "iter", "len", "setitem"):
    _forward(f"__{_name}__")
