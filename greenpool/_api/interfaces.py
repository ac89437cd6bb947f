"""The contracts that drivers of exclusive clients keep, and those who read URLs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from zope.interface import Interface

from greenpool.settings import Settings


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
