"""What the housekeeper does for a queue that is in use."""

from collections.abc import Callable
from dataclasses import dataclass, field

from greenpool._core.moves import QueueMoves
from greenpool._core.pacing import OVERDUE_CHECK, OVERDUE_CONNECT
from greenpool._core.slots import CHECKING, IDLE, LENT, LOOSE, OPENING, RESETTING, Checkout, Slot
from greenpool._runtime.hub import SWEEP
from greenpool.settings import UNLIMITED

UNSTARTED_AFTER = 1.0


@dataclass(frozen=True, slots=True)
class Upkeep:
    """It decides what is overdue, and the queue makes the move. Its methods run under LOCK."""

    queue: QueueMoves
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
        queue.note_demand()
        if queue.waiters:
            self._pass_overdue_connects()
        due = self._wake_late_waiters(now)
        queue.retire_old(now)
        queue.supply(now)
        if queue.limit.pressed:
            queue.limit.tick(now)
        if not queue.waiters:
            if queue.try_rest():
                self.on_rest()
                return False
            return True
        queue.hub.awaited = True
        # Thousands of keys can be in line at the cap, with nothing to look after but their deadlines.
        if due > now + 2 * SWEEP and queue.try_rest():
            queue.hub.watch_from(self, due)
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
        elif slot.abandoned:
            return
        elif (age := queue.age_of(slot)) >= queue.settings.connect_timeout:
            queue.time_out(slot, now)
        elif age >= queue.pacing.patience(OVERDUE_CHECK):
            if slot.state is CHECKING or (slot.state is OPENING and queue.closed):
                queue.abandon(slot)
            elif slot.state is RESETTING:
                queue.pass_over(slot)

    def _pass_overdue_connects(self) -> None:
        """A caller who arrives when a connect is already overdue does not wait for it: its packets may be lost."""
        queue, patience = self.queue, self.queue.pacing.patience(OVERDUE_CONNECT)
        oldest, newest = next(iter(queue.waiters)), next(reversed(queue.waiters))
        most = max(queue.limit.limit / 2, 2)  # a silent server leaves half of the cap to the others
        for slot in list(queue.opening):
            overdue = slot.worker is not None and min(newest.since - slot.since, queue.age_of(slot)) > patience
            if overdue and len(queue.overdue) < most:
                queue.pass_over(slot)
        if not queue.overdue or not queue.hub.runtime.cooperative:
            return
        if len(queue.slots) >= queue.settings.max_size or len(queue.overdue) >= most:
            # One goes on, in case the server is only slow. With no other place, only while its own caller waits.
            last = next(reversed(queue.overdue))
            deserted = queue.settings.max_size == 1 and queue.pacing.usual and oldest.since > last.since
            if len(queue.overdue) > 1 or deserted:
                queue.abandon(last)

    def _wake_late_waiters(self, now: float) -> float:
        """Returns when the next one can be late."""
        queue = self.queue
        if not queue.waiters or queue.settings.acquire_timeout == UNLIMITED:
            return UNLIMITED
        if (grace := queue.grace(now)) > 0:
            return now + grace
        due = UNLIMITED
        for checkout in queue.waiters:
            if checkout.deadline <= now:
                queue.hub.wake(checkout.waiter)
                due = now
            elif checkout.deadline != UNLIMITED:
                return min(due, checkout.deadline)  # they share one timeout, so those behind it are due later still
        return due
