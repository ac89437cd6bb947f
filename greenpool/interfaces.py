"""The contracts that runtimes and drivers keep. Ours and other people's come in by the same door."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from greenlet import greenlet
from zope.interface import Attribute, Interface

from greenpool.settings import Settings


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


class IDriver(Interface):
    """Opens and looks after exclusive clients: those that one greenlet uses at a time.

    A driver that is callable can be `get_pool`'s target. It is called with the options, and returns the driver to use.

    It may also have `probe(client) -> bool`, which runs at every checkout and must neither block nor raise.
    False sends the client to `check` first.
    """

    def connect() -> Any:
        """Open a client. Runs in the background, for at most `connect_timeout`."""

    def check(client: Any) -> bool:
        """Whether a client that has idled for `check_after` still works. Raising means no."""

    def reset(client: Any, interrupted: bool) -> bool:
        """Make a returned client ready for its next holder, or return False to have it closed.

        `interrupted` says that an exception left the lease or was thrown into its holder, so a reply
        may be unread.
        """

    def close(client: Any) -> None:
        """Close a client. Runs in the background."""


class ITransactional(IDriver):
    """A driver whose `with pool.lease()` blocks are transactions. Nested blocks share the first one's.

    `interrupted` says that a timeout, kill or signal handler has hit the holder, so a reply may be unread.
    `reset` follows, and must roll back: it alone ends a `current()` lease.

    It may have a method `is_lost(client)`, which is asked before `current()`'s client is used again outside any
    block. True has the client replaced, so it must mean that no uncommitted work went with it.
    """

    def begin(client: Any, interrupted: bool) -> bool:
        """A block takes charge of the transaction. Return False if the holder's own is in charge, or raise."""

    def commit(client: Any, interrupted: bool) -> bool | None:
        """The block ended cleanly. Commit, or raise. Returning True says that no reply is unread after all."""

    def rollback(client: Any, interrupted: bool) -> bool:
        """An exception left the block, or `commit` raised. Roll back, or return False to have the client closed."""


class IMultiplexer(Interface):
    """Stands behind one client that every greenlet shares, and whose sockets are pooled.

    `pool`, `core` and `hub` are a `SharedPool`, a `PoolCore` and a `HubContext`, from `greenpool.multiplex`.
    """

    errors = Attribute("The `greenpool.errors.ErrorTypes` that its pool raises.")

    def make_client(pool: Any) -> object:
        """The pool's client. It must refer to the pool, and start nothing."""

    def make_local(core: Any, hub: Any) -> object:
        """`SharedLocalPool(core, hub, hooks)` or a subclass's: the pool's share of one process and hub. Does no I/O."""

    def time_left() -> float | None:
        """What remains of a deadline that the caller set in the client's own way."""

    def before_close(pool: Any, timeout: float) -> None:
        """Say goodbye to the server, within `timeout`."""

    def before_clear(pool: Any) -> None:
        """Read again whatever new connections take from files."""


@dataclass(frozen=True, repr=False)
class Recipe:
    """What a URL and its options come to."""

    label: str
    """Names the target. It holds no secret, and is equal in every process."""
    identity: object
    """All that tells this target from another, normalised, secrets included. It is only ever hashed."""
    settings: Settings
    make_driver: Callable[[str | None], object]
    """Returns an `IDriver` or `IMultiplexer`. It is given the digest that keys which differ only in their
    suffix have in common, or None for a pool that is not persistent."""
    surroundings: Callable[[], object] | None = None
    """Reads whatever outside the call is part of `identity`, such as environment variables. While its answer stays
    the same, a repeated call is not parsed again."""


class IScheme(Interface):
    """Reads one kind of URL. Register the class under `greenpool.drivers`, named after the scheme."""

    def parse(url: str, options: Mapping[str, Any], settings: Mapping[str, Any]) -> Recipe:
        """Check and normalise, with no I/O. `settings` are the pool's, as the caller gave them."""
