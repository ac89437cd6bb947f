"""Reads `OPTIONS["pool"]`, in which psycopg_pool's names and greenpool's both stand."""

from collections.abc import Mapping

from greenpool.settings import NAMES, count, seconds, suggest

# They tune psycopg_pool's own threads and methods, so an existing dictionary may keep them.
_IGNORED = ("num_workers", "reconnect_timeout", "close_returns", "open")
_KNOWN = {*NAMES, *_IGNORED, "timeout", "name", "suffix", "reset"}
_DJANGOS_SIZE, _DJANGOS_TIMEOUT = 4, 30

# With no pool, Django sets no limit, and leaves the server's connections to others between requests.
_AS_WITHOUT_A_POOL = {"max_size": None, "max_idle": 10}


def read_pool_options(given: object, alias: str) -> dict[str, object]:
    """Keywords for `get_pool`. Raises `TypeError` or `ValueError` naming a bad one."""
    if given is None or given == {}:
        return {**_AS_WITHOUT_A_POOL, "suffix": alias}
    if given is True:
        given = {}
    if not isinstance(given, Mapping):
        raise TypeError(f"pool must be True, False or a dictionary, not {type(given).__name__}")
    options = {name: value for name, value in given.items() if name not in _IGNORED}
    for name in options.keys() - _KNOWN:
        raise TypeError(f"unknown pool setting {name!r}{suggest(str(name), _KNOWN)}")
    if {"timeout", "acquire_timeout"} <= options.keys():
        raise TypeError("timeout and acquire_timeout are one setting; give only one")
    options.setdefault("acquire_timeout", seconds("timeout", options.pop("timeout", _DJANGOS_TIMEOUT)))
    if options.get("max_size") is None:
        options["max_size"] = count("min_size", options.get("min_size") or _DJANGOS_SIZE, zero=True) or _DJANGOS_SIZE
    options["max_waiting"] = count("max_waiting", options.get("max_waiting"), zero=True) or None
    options.setdefault("suffix", options.pop("name", None) or alias)
    return options
