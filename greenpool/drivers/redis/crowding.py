"""How many commands must be under way before sharing a write is the faster way."""

from collections import deque
from collections.abc import Callable

from greenpool.runtime import monotonic, pristine

# A few callers are faster apart: the client works on one's command while another's is on its way.
FEWEST_CALLERS = 4
# So are more, if the server is far. Apart they take about this many times the CPU, which may be there to spare.
_COST_APART = 4
_WRITES = 8  # in a row, so that one stall of the server shows nothing
_HOLDS_FOR = 1.0

_thread_time: Callable[[], float] = pristine("time").thread_time


class Crowding:
    """It compares the time that this thread idles for a shared write's replies with the CPU that each call takes."""

    def __init__(self) -> None:
        self.fewest = 0.0  # callers, whose work apart would fill that time
        self.until = 0.0  # when it must be measured again
        self._latest = deque([0.0], _WRITES)
        self._cpu = 0.0

    @staticmethod
    def idle_time() -> float:
        """A clock that stops while this thread works."""
        return monotonic() - _thread_time()

    def note_reply(self, calls: int, sent_at: float) -> None:
        """The first reply has come to a write of `calls`, which was made at this `idle_time`."""
        now, cpu = monotonic(), _thread_time()
        spent, self._cpu = cpu - self._cpu, cpu
        self._latest.append((now - cpu - sent_at) * calls / (_COST_APART * spent) if spent > 0 else 0)
        self.fewest, self.until = min(self._latest), now + _HOLDS_FOR
