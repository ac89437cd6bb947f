"""The errors that a pool raises."""

from typing import NamedTuple


class PoolError(Exception):
    """Base of every error that greenpool raises while it is in use."""


class PoolTimeout(PoolError):
    """No connection could be had before the deadline."""


class PoolFull(PoolError):
    """A stated limit, `max_waiting` or `max_keys`, has been reached."""


class PoolClosed(PoolError):
    """The pool was closed, or the work belongs to the process that this one was forked from."""


class PatchError(PoolError):
    """Monkey-patching is missing or came too late. The message names the cure."""


class ErrorTypes(NamedTuple):
    """The classes that a pool raises. A driver gives subclasses that its library's own handlers catch too."""

    timeout: type[PoolTimeout] = PoolTimeout
    full: type[PoolFull] = PoolFull
    closed: type[PoolClosed] = PoolClosed
