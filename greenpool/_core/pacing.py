"""What a queue has learnt of its server: how long to wait for it, and how soon to try again."""

from greenpool.settings import UNLIMITED

FIRST_RETRY = 0.1
LAST_RETRY, LAST_RETRY_FOR_WAITERS = 10.0, 1.0
# A job is overdue once it has taken this many usual connects, and at least this long.
USUAL_CONNECTS = 4
OVERDUE_CONNECT, OVERDUE_CHECK = 0.25, 1.0


class Pacing:
    __slots__ = ("_delay", "_failed_at", "failing_since", "usual")

    def __init__(self) -> None:
        self.usual = 0.0  # what a connect takes; 0 until one has worked
        self.forgive()

    def forgive(self) -> None:
        self.failing_since = UNLIMITED
        self._failed_at = self._delay = 0.0

    def connected(self, took: float) -> None:
        # One slow connect, as at the end of an outage, must not set the standard.
        self.usual = min(took, 2 * self.usual or took)
        self.forgive()

    def failed(self, now: float) -> None:
        self.failing_since = min(self.failing_since, now)
        self._failed_at, self._delay = now, min(2 * self._delay or FIRST_RETRY, LAST_RETRY)

    def retry_at(self, longest: float = LAST_RETRY) -> float:
        return self._failed_at + min(self._delay, longest)

    def patience(self, least: float) -> float:
        return max(USUAL_CONNECTS * self.usual, least)
