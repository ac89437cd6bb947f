"""The work on a slot that can block: connecting, checking, resetting and closing."""

from greenlet import GreenletExit

from greenpool._core.slots import CHECKING, CLOSING, OPENING, ConnectionHooks, Slot, State


class Overdue(BaseException):
    """Thrown into a worker whose job is given up."""


class Job:
    """What a worker does for a slot, and how it went."""

    def __init__(self, hooks: ConnectionHooks, kind: State, interrupted: bool) -> None:
        self._hooks, self._interrupted = hooks, interrupted
        self.kind = kind
        self.worked = False
        self.failure: BaseException | None = None

    def run(self, slot: Slot) -> None:
        try:
            self.worked = self._work(slot)
        except (Overdue, GreenletExit):
            pass
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:
            self.failure = error

    def _work(self, slot: Slot) -> bool:
        hooks = self._hooks
        if self.kind is OPENING:
            slot.client = hooks.connect()
            return True
        if self.kind is CLOSING:
            hooks.close(slot.client, slot.reason)
            return True
        if self.kind is CHECKING:
            return hooks.check is None or hooks.check(slot.client) is not False
        return hooks.reset is None or hooks.reset(slot.client, self._interrupted) is not False
