"""What the driver knows about Redis's commands: which are quick, which wait, and which change the session."""

import math
from collections.abc import Sequence

Command = Sequence[object]


def _spellings(names: str) -> frozenset[object]:
    return frozenset(spelling for name in f"{names} {names.lower()}".split() for spelling in (name, name.encode()))


# They change nothing, so sending one again is harmless.
READS = _spellings("""
    BITCOUNT BITFIELD_RO BITPOS GET GETBIT GETRANGE MGET STRLEN EXISTS EXPIRETIME PEXPIRETIME PTTL SCAN TTL TYPE
    HEXISTS HGET HGETALL HKEYS HLEN HMGET HPTTL HRANDFIELD HSCAN HSTRLEN HTTL HVALS LINDEX LLEN LPOS LRANGE
    SCARD SISMEMBER SMEMBERS SMISMEMBER SRANDMEMBER SSCAN
    ZCARD ZCOUNT ZLEXCOUNT ZMSCORE ZRANDMEMBER ZRANGE ZRANGEBYLEX ZRANGEBYSCORE ZRANK ZREVRANGE ZREVRANGEBYLEX
    ZREVRANGEBYSCORE ZREVRANK ZSCAN ZSCORE GEODIST GEOHASH GEOPOS PFCOUNT XLEN XRANGE XREVRANGE ECHO PING TIME
""")
# They never wait for another client and leave nothing on the connection, so they can share one.
QUICK = READS | _spellings("""
    APPEND BITFIELD DECR DECRBY DELEX GETDEL GETEX GETSET INCR INCRBY INCRBYFLOAT MSET MSETEX MSETNX PSETEX SET SETBIT
    SETEX SETNX SETRANGE COPY DEL EXPIRE EXPIREAT PERSIST PEXPIRE PEXPIREAT RENAME RENAMENX TOUCH UNLINK
    HDEL HEXPIRE HGETDEL HGETEX HINCRBY HINCRBYFLOAT HMSET HPERSIST HPEXPIRE HSET HSETEX HSETNX
    LINSERT LMOVE LMPOP LPOP LPUSH LPUSHX LREM LSET LTRIM RPOP RPOPLPUSH RPUSH RPUSHX SADD SMOVE SPOP SREM
    ZADD ZINCRBY ZMPOP ZPOPMAX ZPOPMIN ZREM ZREMRANGEBYLEX ZREMRANGEBYRANK ZREMRANGEBYSCORE
    GEOADD PFADD XACK XADD XDEL XTRIM PUBLISH SPUBLISH
""")
# They leave nothing either. But a script can run for long, and would keep back every reply of its connection.
STATELESS = QUICK | _spellings("EVAL EVAL_RO EVALSHA EVALSHA_RO FCALL FCALL_RO")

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
