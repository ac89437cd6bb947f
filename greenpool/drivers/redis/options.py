"""Reads redis-py's URLs and keywords, and checks them."""

import copy
import functools
import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast
from urllib.parse import quote, unquote, unquote_plus, urlsplit

import redis
from redis.connection import URL_QUERY_ARGUMENT_PARSERS, AbstractConnection, parse_url

from greenpool.drivers import urls
from greenpool.drivers.aliases import take_settings
from greenpool.settings import UNLIMITED, Settings, read

Options = dict[str, object]

DEFAULTS = Settings(max_size=100, max_connecting=UNLIMITED)  # as redis-py's pool
SENTINEL_PORT = 26379

_ALIASES = {"max_connections": "max_size", "timeout": "acquire_timeout"}  # as BlockingConnectionPool spells them
_ADDRESS = ("host", "port", "path", "db", "username", "password")
# To other options None means the default. To these it means "check nothing", "send nothing" or "no limit".
_TAKE_NONE = (
    *("ssl_cert_reqs", "driver_info", "lib_name", "lib_version"),
    *("socket_timeout", "socket_connect_timeout", "socket_keepalive_options"),
)
_READERS: Options = {**URL_QUERY_ARGUMENT_PARSERS, "port": int, "min_other_sentinels": int}
_OURS: Options = {"pipelining": True, "credentials": None}
_OF_SENTINELS: Options = {
    **dict.fromkeys(("sentinels", "service_name", "sentinel_kwargs", "sentinel_username", "sentinel_password")),
    "is_master": True,
    "check_connection": False,
    "min_other_sentinels": 0,
    "force_master_ip": None,
}


@dataclass(frozen=True, repr=False)
class Target:
    """Which server, and how to speak to it."""

    kind: type[AbstractConnection]
    keywords: Options

    @property
    def identity(self) -> object:
        # Settings objects that have no `==` count by their fields, or each new one would make a pool.
        config = self.keywords.get("maint_notifications_config")
        return self.kind, self.keywords | ({"maint_notifications_config": vars(config)} if config else {})

    @property
    def label(self) -> str:
        keywords, tls = self.keywords, "s" * issubclass(self.kind, redis.SSLConnection)
        if isinstance(sentinels := keywords.get("sentinels"), list):
            hosts = ",".join(_host_and_port(*each) for each in sentinels)
            role = "" if keywords.get("is_master", True) else "?is_master=false"
            return f"redis+sentinel://{hosts}/{quote(str(keywords['service_name']))}/{keywords['db']}{role}"
        if "host" not in keywords:
            return f"unix://{quote(str(keywords['path']))}?db={keywords['db']}"
        return f"redis{tls}://{_host_and_port(keywords['host'], keywords['port'])}/{keywords['db']}"


def _host_and_port(host: object, port: object) -> str:
    text = quote(str(host), safe=":")
    return f"[{text}]:{port}" if ":" in text else f"{text}:{port}"


def read_url(url: str) -> Options:
    """The keywords that a URL stands for. Those of its query are still text."""
    scheme, separator, rest = url.strip().partition("://")
    if not separator or scheme.lower() not in ("redis", "rediss", "unix", "redis+sentinel"):
        raise ValueError("the URL must start with redis://, rediss://, unix:// or redis+sentinel://")
    address, query = urls.split_query(f"{scheme.lower()}://{rest}")
    stated = _read_sentinels(address) if address.startswith("redis+") else _read_address(address)
    return stated | {name: unquote_plus(value) for name, value in query.items() if value}


def _read_address(address: str) -> Options:
    try:
        parts = urlsplit(address)
        parsed: Options | None = parse_url(address)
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


def _read_sentinels(address: str) -> Options:
    authority, _, path = address.partition("://")[2].partition("/")
    if "@" in path:
        raise ValueError(urls.ESCAPE)
    login, at, hosts = authority.rpartition("@")
    service, _, db = path.partition("/")
    each = [_read_address(f"redis://{host}") for host in hosts.split(",")]
    if not service or not all("host" in one for one in each):
        raise ValueError("the URL must name the Sentinels and the service: redis+sentinel://host1,host2/service/0")
    sentinels = [(one["host"], one.get("port", SENTINEL_PORT)) for one in each]
    return _read_address(f"redis://{login}{at}/{db}") | {"sentinels": sentinels, "service_name": unquote(service)}


def read_target(
    in_url: Options, given: Options, settings: Mapping[str, object], url: str = ""
) -> tuple[Target, Settings]:
    """A keyword replaces the URL's value, except that neither quietly picks a server, a database or a user."""
    in_url, given = dict(in_url), dict(given)
    for options in (in_url, given):
        options.pop("queue_class", None)  # the order in which BlockingConnectionPool lends
        if options.get("max_connections") in (None, 0):  # redis-py's way to ask for the default
            options.pop("max_connections", None)
    stated = take_settings(_ALIASES, in_url, given, settings)
    kind = _take_kind(in_url, given)
    known = parameters(cast(type, kind)) | _pool_parameters() | _OURS
    if issubclass(kind, redis.SentinelManagedConnection):
        known |= _OF_SENTINELS
    in_url, given = _read_options(in_url, known, url), _read_options(given, known, "")
    for name in _ADDRESS:
        if name in in_url and given.get(name, in_url[name]) != in_url[name]:
            raise ValueError(f"{name} is given in the URL and as a keyword, with different values")
    keywords = {"db": 0, "pipelining": True} | in_url | given
    if "sentinels" in known:
        keywords["sentinels"] = _read_addresses(keywords.get("sentinels"), keywords.get("service_name"))
    elif "host" in known:
        keywords = {"host": "localhost", "port": 6379} | keywords
    elif not keywords.get("path"):
        raise ValueError("a unix:// URL needs the path of a socket, as in unix:///run/redis.sock")
    if "credentials" in keywords and {"username", "password", "credential_provider"} & keywords.keys():
        raise ValueError("credentials cannot be given with username, password or credential_provider")
    _align_connect_timeouts(keywords, stated)
    return Target(kind, keywords), DEFAULTS.updated(stated)


def _take_kind(in_url: Options, given: Options) -> type[AbstractConnection]:
    kind = given.pop("connection_class", in_url.pop("connection_class", None))
    has_sentinels = "sentinels" in in_url or "sentinels" in given
    if has_sentinels:
        tls = urls.boolean("ssl", given.pop("ssl", in_url.pop("ssl", False)))
        kind = kind or (redis.SentinelManagedSSLConnection if tls else redis.SentinelManagedConnection)
    kind = kind or redis.Connection
    base = redis.SentinelManagedConnection if has_sentinels else AbstractConnection
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise TypeError(f"connection_class must be a subclass of redis-py's {base.__name__}")
    return kind


def _read_addresses(sentinels: object, service: object) -> list[tuple[str, int]]:
    pairs = list(sentinels) if isinstance(sentinels, list | tuple) else []
    if not service or not pairs or not all(isinstance(each, list | tuple) and len(each) == 2 for each in pairs):
        raise ValueError("Sentinel needs a service_name, and sentinels as a list of (host, port)")
    return [(str(host).lower(), int(port)) for host, port in pairs]


def _align_connect_timeouts(keywords: Options, settings: Options) -> None:
    """Where only one of the two limits on a connect is stated, the other's default must not cut it short."""
    if "connect_timeout" in settings:
        limit = read("connect_timeout", settings["connect_timeout"])
        keywords.setdefault("socket_connect_timeout", min(limit, 1e8))
    elif isinstance(stated := keywords.get("socket_connect_timeout"), float) and stated > DEFAULTS.connect_timeout:
        settings["connect_timeout"] = stated


@functools.cache
def parameters(kind: type) -> Options:
    """The keywords that a class takes, and their defaults. Each class passes those it does not know to its base."""
    signatures = [inspect.signature(vars(base)["__init__"]) for base in kind.__mro__[::-1] if "__init__" in vars(base)]
    return {
        name: parameter.default
        for signature in signatures
        for name, parameter in signature.parameters.items()
        if parameter.default is not parameter.empty
    }


@functools.cache
def _pool_parameters() -> Options:
    return parameters(redis.ConnectionPool) | {"cache": None, "cache_config": None}


def _read_options(options: Options, known: Options, url: str) -> Options:
    urls.refuse_unknown(options, known, "Redis", url)
    stated = {name: value for name, value in options.items() if value is not None or name in _TAKE_NONE}
    return {name: _read_value(name, value, known[name]) for name, value in stated.items()}


def _read_value(name: str, value: object, default: object) -> object:
    reader = _READERS.get(name)
    if value is None:
        return None
    if isinstance(default, bool) or name == "socket_keepalive":
        return urls.boolean(name, value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str) and name in ("host", "ssl_cert_reqs"):
        return value.lower()
    if name in ("retry_on_error", "socket_keepalive_options", "sentinel_kwargs") and not isinstance(value, str):
        return copy.copy(value)  # what a key was made from must not change under it
    if not callable(reader) or not (isinstance(value, str) or reader is float):
        return value
    try:
        number = reader(value)
    except (TypeError, ValueError):
        raise ValueError(f"bad value for {name}") from None
    if isinstance(number, int | float) and not number >= 0:
        raise ValueError(f"{name} must be 0 or more")
    return number


def of_client(arguments: tuple[object, ...], keywords: Options) -> Options:
    """The arguments of `redis.Redis(...)` by name."""
    names = list(parameters(redis.Redis))
    if len(arguments) > len(names) or keywords.keys() & names[: len(arguments)]:
        raise TypeError("Redis() got too many positional arguments, or one of them as a keyword too")
    return dict(zip(names, arguments, strict=False)) | keywords


def for_pool(options: Options) -> Options:
    """What `redis.Redis(**options)` would pass to its pool. Its defaults differ from a pool's: it retries."""
    defaults = parameters(redis.Redis)
    options = {"retry": defaults["retry"]} | options
    if redis.VERSION >= (6,):
        options.pop("retry_on_timeout", None)  # it has no effect there
    path, tls = options.pop("unix_socket_path", None), options.pop("ssl", False)
    kind = redis.UnixDomainSocketConnection if path is not None else redis.SSLConnection if tls else redis.Connection
    usable = parameters(kind).keys() | _pool_parameters().keys()
    kept = {name: value for name, value in options.items() if name in usable or name not in defaults}
    if tls and path is None:
        kept.setdefault("ssl_check_hostname", defaults["ssl_check_hostname"])
    return {"connection_class": kind} | kept | ({} if path is None else {"path": path})
