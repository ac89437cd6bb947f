"""What the housekeeper does for a queue that is in use."""

from collections.abc import Callable
from dataclasses import dataclass, field

from greenpool._core.queue import ConnectionQueue
from greenpool._core.slots import IDLE, LENT, LOOSE, OPENING, Checkout, Slot
from greenpool.settings import UNLIMITED

UNSTARTED_AFTER = 1.0


@dataclass(frozen=True, slots=True)
class Upkeep:
    """It decides what is overdue, and the queue makes the move. Its methods run under LOCK."""

    queue: ConnectionQueue
    on_rest: Callable[[], object] = field(compare=False)

    def tick(self, now: float) -> bool:
        queue = self.queue
        for slot in list(queue.slots):
            if slot.state is LOOSE:
                queue.place(slot, now)
            elif slot.state is LENT and slot.checkout is not None:
                self._watch_holder(slot.checkout, now)
            elif slot.state is not IDLE and slot in queue.slots:
                self._watch_worker(slot, now)
        self._wake_late_waiters(now)
        queue.retire_old(now)
        queue.supply(now)
        if queue.limit.pressed:
            queue.limit.serve()
        if queue.waiters:
            queue.hub.awaited = True
        elif queue.try_rest():
            self.on_rest()
            return False
        return True

    def _watch_holder(self, checkout: Checkout, now: float) -> None:
        if checkout.owner.has_ended():
            checkout.owner.release_all()
        if checkout.slot is not None and now - checkout.since >= self.queue.settings.leak_after:
            self.queue.report_leak(checkout, now)

    def _watch_worker(self, slot: Slot, now: float) -> None:
        queue, worker = self.queue, slot.worker
        if worker is None and now - slot.since < UNSTARTED_AFTER:
            return
        if worker is None and not queue.hub.is_dead():
            queue.restart(slot, now)  # a signal handler raised in the worker before it began, or the hub is very busy
        elif worker is None or worker.dead:
            queue.finish(slot, slot.state is OPENING and slot.client is not None, None)
        elif now >= slot.deadline:
            queue.give_up(slot, now)

    def _wake_late_waiters(self, now: float) -> None:
        queue = self.queue
        for checkout in queue.waiters:
            if checkout.deadline <= now:
                queue.hub.wake(checkout.waiter)
            elif checkout.deadline != UNLIMITED or queue.settings.acquire_timeout == UNLIMITED:
                return  # they share one timeout, so those behind it are due later still
