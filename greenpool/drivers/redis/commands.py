"""What the driver knows about Redis's commands: which are quick, which wait, and which change the session."""

import math
from collections.abc import Sequence

Command = Sequence[object]

# They never wait for another client and leave nothing on the connection, so they can share one.
_QUICK = """
    APPEND BITCOUNT BITFIELD BITFIELD_RO BITPOS DECR DECRBY DELEX GET GETBIT GETDEL GETEX GETRANGE GETSET INCR INCRBY
    INCRBYFLOAT MGET MSET MSETEX MSETNX PSETEX SET SETBIT SETEX SETNX SETRANGE STRLEN
    COPY DEL EXISTS EXPIRE EXPIREAT EXPIRETIME PERSIST PEXPIRE PEXPIREAT PEXPIRETIME PTTL RENAME RENAMENX SCAN TOUCH
    TTL TYPE UNLINK
    HDEL HEXISTS HEXPIRE HGET HGETALL HGETDEL HGETEX HINCRBY HINCRBYFLOAT HKEYS HLEN HMGET HMSET HPERSIST HPEXPIRE
    HPTTL HRANDFIELD HSCAN HSET HSETEX HSETNX HSTRLEN HTTL HVALS
    LINDEX LINSERT LLEN LMOVE LMPOP LPOP LPOS LPUSH LPUSHX LRANGE LREM LSET LTRIM RPOP RPOPLPUSH RPUSH RPUSHX
    SADD SCARD SISMEMBER SMEMBERS SMISMEMBER SMOVE SPOP SRANDMEMBER SREM SSCAN
    ZADD ZCARD ZCOUNT ZINCRBY ZLEXCOUNT ZMPOP ZMSCORE ZPOPMAX ZPOPMIN ZRANDMEMBER ZRANGE ZRANGEBYLEX ZRANGEBYSCORE
    ZRANK ZREM ZREMRANGEBYLEX ZREMRANGEBYRANK ZREMRANGEBYSCORE ZREVRANGE ZREVRANGEBYLEX ZREVRANGEBYSCORE ZREVRANK
    ZSCAN ZSCORE
    GEOADD GEODIST GEOHASH GEOPOS PFADD PFCOUNT XACK XADD XDEL XLEN XRANGE XREVRANGE XTRIM
    ECHO EVAL EVAL_RO EVALSHA EVALSHA_RO FCALL FCALL_RO PING PUBLISH SPUBLISH TIME
"""
QUICK: frozenset[object] = frozenset(
    spelling for name in (_QUICK + _QUICK.lower()).split() for spelling in (name, name.encode())
)

# What stays behind on a connection.
WATCHING, QUEUEING, ALTERED, STREAMING = 1, 2, 4, 8

# They only act on later commands, which would go out on other connections and quietly do the wrong thing.
NEED_A_LEASE = (
    *("SELECT", "MULTI", "WATCH", "AUTH", "READONLY", "READWRITE", "ASKING", "SCRIPT DEBUG"),
    *("CLIENT CACHING", "CLIENT NO-EVICT", "CLIENT NO-TOUCH", "CLIENT TRACKING"),
)
_ALTERING = ("HELLO", "RESET", "QUIT", "CLIENT CAPA", "CLIENT REPLY", "CLIENT SETINFO", "CLIENT SETNAME")
# What each command adds to the residue, and what it removes.
EFFECTS = {
    **dict.fromkeys(NEED_A_LEASE + _ALTERING, (ALTERED, 0)),
    **dict.fromkeys(("SUBSCRIBE", "PSUBSCRIBE", "SSUBSCRIBE", "MONITOR", "SYNC", "PSYNC"), (STREAMING, 0)),
    "WATCH": (WATCHING, 0),
    "UNWATCH": (0, WATCHING),
    "MULTI": (QUEUEING, 0),
    "EXEC": (0, WATCHING | QUEUEING),
    "DISCARD": (0, WATCHING | QUEUEING),
}

# Which word of a blocking command is its time limit, and the seconds in its unit.
_LIMITS = {
    **dict.fromkeys(("BLPOP", "BRPOP", "BRPOPLPUSH", "BLMOVE", "BZPOPMIN", "BZPOPMAX"), (-1, 1.0)),
    **dict.fromkeys(("BLMPOP", "BZMPOP"), (1, 1.0)),
    **dict.fromkeys(("WAIT", "WAITAOF"), (-1, 0.001)),
    "BZMOVE": (4, 1.0),
    "BLMOVEM": (5, 1.0),
}


def text_of(word: object) -> str:
    return bytes(word).decode("latin-1") if isinstance(word, bytes | bytearray | memoryview) else str(word)


def words_of(command: Command) -> list[object]:
    """As the server gets them: redis-py splits the first argument at its spaces."""
    return [*(text_of(command[0]).split() or [""]), *command[1:]]


def name_of(command: Command) -> str:
    words = words_of(command)
    name = text_of(words[0]).upper()
    return f"{name} {text_of(words[1]).upper()}" if name in ("CLIENT", "SCRIPT") and words[1:] else name


def blocks_for(name: str, command: Command) -> float:
    """The seconds for which the server may keep back its reply."""
    if name in _LIMITS:
        place, unit = _LIMITS[name]
        return _limit(words_of(command), place) * unit
    if name in ("XREAD", "XREADGROUP", "TS.READ"):
        words, place = words_of(command), 2 if name == "TS.READ" else 1
        while place < len(words) and (option := text_of(words[place]).upper()) != "STREAMS":
            if option == "BLOCK":
                return _limit(words, place + 1) / 1000
            place += 3 if option == "GROUP" else 1  # a group or a consumer may be named BLOCK
    return 0


def _limit(words: list[object], place: int) -> float:
    try:
        limit = float(text_of(words[place]))
    except (IndexError, ValueError):
        return 0  # the server refuses it at once
    return math.inf if limit == 0 else limit if limit > 0 else 0


def are_quick(commands: Sequence[Command]) -> bool:
    """Whether a pipeline, or a whole transaction, can share a connection."""
    if len(commands) > 1 and commands[0] == ("MULTI",) and commands[-1] == ("EXEC",):
        commands = commands[1:-1]
    return all(command[0] in QUICK for command in commands)
