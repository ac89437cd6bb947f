"""The `redis://`, `rediss://` and `unix://` schemes."""

import functools
import inspect
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, unquote_plus, urlsplit

import redis
from redis.connection import URL_QUERY_ARGUMENT_PARSERS, parse_url
from zope.interface import implementer

from greenpool.drivers import urls
from greenpool.drivers.redis.driver import RedisDriver
from greenpool.interfaces import IScheme, Recipe
from greenpool.settings import NAMES, Settings, read

SETTINGS = {"max_connections": "max_size", "timeout": "acquire_timeout"}  # as BlockingConnectionPool spells them
ADDRESS = ("host", "port", "path", "db", "username", "password")
# To other options None means the default. To these it means "check nothing" or "send nothing".
_TAKE_NONE = ("ssl_cert_reqs", "driver_info", "lib_name", "lib_version")
_READERS: dict[str, Any] = {**URL_QUERY_ARGUMENT_PARSERS, "port": int}


@implementer(IScheme)
class RedisScheme:
    def parse(self, url: str, options: Mapping[str, Any], settings: Mapping[str, Any]) -> Recipe:
        address, query = urls.split_query(url)
        in_url = _read_address(address) | {name: unquote_plus(value) for name, value in query.items() if value}
        given = dict(options)
        kind = given.pop("connection_class", in_url.pop("connection_class", redis.Connection))
        if redis.connection.AbstractConnection not in getattr(kind, "__mro__", ()):
            raise TypeError("connection_class must be a subclass of one of redis-py's connection classes")
        if getattr(given.pop("maint_notifications_config", None), "enabled", False):
            raise ValueError("maint_notifications_config must be disabled: they need redis-py's own pools")
        normal = Settings().updated(_take_settings(in_url, {}) | _take_settings(given, settings))
        keywords = _merge(_read_options(kind, in_url), _read_options(kind, given))
        # redis-py 8 gives up on any reply after 5 s, even that of a BLPOP which was told to wait longer.
        keywords = {"db": 0, "socket_timeout": None} | keywords
        if "host" in _defaults(kind):
            keywords = {"host": "localhost", "port": 6379} | keywords
        elif not keywords.get("path"):
            raise ValueError("a unix:// URL needs the path of a socket, as in unix:///run/redis.sock")
        kind(**keywords)  # it checks the values, and opens nothing
        return Recipe(
            _label(url.partition(":")[0], keywords), (kind, keywords), normal, lambda _: RedisDriver(kind, keywords)
        )


def _read_address(address: str) -> dict[str, Any]:
    try:
        parts = urlsplit(address)
        parsed: dict[str, Any] | None = parse_url(address)  # type: ignore[no-untyped-call]
    except ValueError:
        parsed = None  # its text can quote a piece of the password
    if parsed is None or "#" in address or ("@" in parts.path and (parts.scheme != "unix" or parts.netloc)):
        raise ValueError(f"{urls.ESCAPE}, and the port as a number")
    if parts.scheme == "unix":
        if parts.netloc.rpartition("@")[2]:
            raise ValueError("a unix:// URL has no host, so its path follows three slashes: unix:///run/redis.sock")
    elif unquote(parts.path).strip("/") and "db" not in parsed:
        raise ValueError("the URL's path must be the number of a database")
    return parsed


def _take_settings(options: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Move the pool's settings out of `options`, in either spelling."""
    taken = dict(settings)
    for option in [option for option in options if option in NAMES or option in SETTINGS]:
        name, value = SETTINGS.get(option, option), options.pop(option)
        if value is None and option == "max_connections":
            continue  # redis-py's way to ask for the default
        if read(name, taken.setdefault(name, value)) != read(name, value):
            raise ValueError(f"{name} is given twice, with different values")
    return taken


@functools.cache
def _defaults(kind: type) -> dict[str, Any]:
    """The keywords that a connection class takes. Each class passes those it does not know on to its base."""
    signatures = [inspect.signature(base.__init__) for base in kind.__mro__[::-1] if "__init__" in vars(base)]  # type: ignore[misc]
    return {
        name: parameter.default
        for signature in signatures
        for name, parameter in signature.parameters.items()
        if parameter.default is not parameter.empty and "maint" not in name
    }


def _read_options(kind: type, options: Mapping[str, Any]) -> dict[str, Any]:
    defaults = _defaults(kind)
    urls.refuse_unknown(options, defaults, "Redis")
    stated = {name: value for name, value in options.items() if value is not None or name in _TAKE_NONE}
    return {name: _read_value(name, value, defaults[name]) for name, value in stated.items()}


def _read_value(name: str, value: Any, default: object) -> Any:
    reader = _READERS.get(name)
    if isinstance(default, bool) or name == "socket_keepalive":
        return urls.boolean(name, value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str) and name in ("host", "ssl_cert_reqs"):
        return value.lower()
    if reader is None or not (isinstance(value, str) or reader is float):
        return value
    try:
        number = reader(value)
    except (TypeError, ValueError):
        raise ValueError(f"bad value for {name}") from None
    if reader in (int, float) and not number >= 0:
        raise ValueError(f"{name} must be 0 or more")
    return number


def _merge(in_url: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    # redis-py lets the URL win, and greenpool the keyword. Neither should quietly pick a database.
    for name in ADDRESS:
        if name in in_url and given.get(name, in_url[name]) != in_url[name]:
            raise ValueError(f"{name} is given in the URL and as a keyword, with different values")
    return in_url | given


def _label(scheme: str, keywords: Mapping[str, Any]) -> str:
    if "host" not in keywords:
        return f"unix://{quote(keywords['path'])}?db={keywords['db']}"
    host = quote(keywords["host"], safe=":")
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{keywords['port']}/{keywords['db']}"
