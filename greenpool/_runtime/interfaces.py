"""The contracts that runtimes keep."""

from collections.abc import Callable
from typing import Any

from greenlet import greenlet
from zope.interface import Attribute, Interface


class IRuntime(Interface):
    """How work waits and runs side by side.

    Register the class under the `greenpool.runtimes` entry point, named after the module that patches
    the process. It needs a static `is_patched()`, and is made with no arguments once in each hub.
    """

    cooperative = Attribute("True if each native thread has a hub; false if all threads share one instance.")

    def is_patched() -> bool:
        """Whether this runtime has patched the process."""

    def waiter() -> object:
        """A token for one `park`."""

    def park(waiter: Any, timeout: float | None, background: bool) -> None:
        """Block until `wake(waiter)` or the timeout, and then return without raising.

        A `background` wait must not keep the hub from finishing.
        """

    def wake(waiter: Any) -> None:
        """End the waiter's `park` soon. Never yields. May come early, late or twice."""

    def spawn(work: Callable[[], object]) -> None:
        """Run `work` soon, beside the caller. Never yields."""

    def interrupt(worker: greenlet, error: BaseException) -> None:
        """Raise `error` in a spawned worker soon, if the runtime can. Never yields."""

    def failed(ended: greenlet) -> bool:
        """Whether the runtime caught an exception that ended this greenlet."""

    def after_fork() -> None:
        """In a forked child, stop sharing the hub's kernel state with the parent."""


class IExpiringWaits(Interface):
    """For a runtime that ends its own timed waits by throwing into the waiter. Without it, every throw interrupts."""

    def is_expired_wait(origin: greenlet) -> bool:
        """Whether what `origin` is throwing into the calling greenlet only ends a wait such as `Event.wait(1)`."""


class IDescriptorWaits(Interface):
    """For a runtime that can wait on one descriptor in less time than it takes to make a selector."""

    def wait_for(descriptor: int, events: int, timeout: float | None) -> int:
        """Block until some of `events`, as `selectors` numbers them, are ready. Returns those, or 0 at the timeout."""
