"""Asks a server whether it drops a client whose replies are large together, as those of a shared write can be."""

import enum
import re

import redis

from greenpool.drivers.redis.connection import Tracked

_PATIENCE = 1.0
_QUESTIONS = [("CONFIG", "GET", option) for option in ("client-output-buffer-limit", "maxmemory-clients")]


class Limit(enum.Enum):
    UNASKED = enum.auto()
    ASKING = enum.auto()
    UNKNOWN = enum.auto()
    ABSENT = enum.auto()
    PRESENT = enum.auto()


def may_ask(connection: Tracked) -> bool:
    """A named user is likely to be refused, and that shows in the server's security log."""
    return connection.credential_provider is None and connection.username in (None, "", "default")


def ask(connection: Tracked) -> Limit:
    """In one round trip. Hosted servers often refuse, and some proxies hang up or say nothing."""
    replies: list[object] = []
    try:
        with connection.impatient(_PATIENCE):
            connection.send_packed_command(connection.pack_commands(_QUESTIONS), False)
            for _ in _QUESTIONS:
                try:
                    replies.append(connection.read_response())
                except redis.ResponseError:
                    replies.append(None)
    except redis.RedisError:
        return Limit.UNKNOWN
    buffer = re.search(r"normal (\d+) (\d+)", repr(replies[0]))
    if buffer is None or replies[1] is None:
        return Limit.UNKNOWN
    return Limit.PRESENT if re.search("[1-9]", f"{buffer[0]} {replies[1]!r}") else Limit.ABSENT
