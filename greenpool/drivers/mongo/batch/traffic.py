"""Who is reading or inserting in each collection at this moment."""

from weakref import WeakValueDictionary

# A batch costs about as much as this many calls on the direct path save by being in one.
FEWEST_CALLS = 6
FEWEST_CALLERS = FEWEST_CALLS  # at one time, before any of them looks for a batch
REST = 400  # calls that do not look for a batch after one has looked in vain


class Traffic:
    """One kind of operation on one collection, for one key. The counts only guide, so threads may race."""

    callers = 0  # merged or not
    resting = 0  # how many more calls go alone
    credit = 0  # calls in the last batch that was sent, less what vain looks have cost since
    deliveries = 0  # how often callers have been woken with their answers

    def __init__(self) -> None:
        self.open: dict[object, object] = {}  # the batches that can be joined, by what their calls have in common

    def look_in_vain(self) -> None:
        """Stragglers beside a crowd that merges do not stop it."""
        if self.credit > 0:
            self.credit -= FEWEST_CALLS
        else:
            self.resting = REST


class AllTraffic(WeakValueDictionary[object, Traffic]):
    """Each lasts as long as a collection object that has used it."""
