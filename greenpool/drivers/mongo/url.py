"""Reads MongoDB hosts and URLs, with no secret in any error or warning."""

import difflib
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar
from urllib.parse import quote, urlencode

from pymongo.common import URI_OPTIONS_VALIDATOR_MAP as KNOWN
from pymongo.errors import ConfigurationError, InvalidURI
from pymongo.uri_parser_shared import _validate_uri, split_hosts, split_options

from greenpool.drivers.mongo import values
from greenpool.settings import suggest

T = TypeVar("T")

# Ignoring an option with one of these in its name could weaken TLS or authentication.
_GUARDS = re.compile(r"tls|ssl|cert|auth|gssapi|user|pass|pwd|proxy|srvallowed")
_ESCAPE = "user names and passwords in the URL must be escaped; use urllib.parse.quote_plus"


class Address(NamedTuple):
    url: str  # with no credentials and no options
    options: dict[str, object]  # those of the URL, its user name and password included


def read(host: str | Sequence[str], port: int | str) -> Address:
    entities = [host] if isinstance(host, str) else host
    if not isinstance(entities, list | tuple | set | frozenset) or not all(isinstance(e, str) for e in entities):
        raise TypeError("host must be a string or a list of strings")
    if isinstance(port, str) and port.strip().isdigit():
        port = int(port)
    if not isinstance(port, int) or isinstance(port, bool):
        raise TypeError(f"port must be an instance of int, not {type(port).__name__}")
    if not 0 < port < 65536:
        raise ValueError("port must be between 1 and 65535")
    if sum("/" in entity for entity in entities) > 1:
        raise ConfigurationError("host must not contain multiple MongoDB URIs")

    nodes: set[tuple[str, int | None]] = set()
    options: dict[str, object] = {}
    database = ""
    for entity in map(str.strip, entities):
        if "/" not in entity:
            if "@" in entity:
                raise InvalidURI("a host with a user name must be a URL that starts with mongodb://")
            nodes.update(_discreetly("bad host", split_hosts, entity, port))
            continue
        checked, options = _split(entity)
        parsed = _discreetly("bad URL", _validate_uri, checked, port)
        options |= {name: parsed[name] for name in ("username", "password") if parsed[name]}
        nodes.update(parsed["nodelist"])
        database = quote(parsed["database"] or "", safe="")
        if parsed["fqdn"]:
            if len(entities) > 1:
                raise ConfigurationError("a mongodb+srv:// URL cannot be mixed with other hosts")
            return Address(f"mongodb+srv://{parsed['fqdn']}/{database}", options)
    if not nodes:
        raise ConfigurationError("need to specify at least one host")
    return Address(f"mongodb://{','.join(sorted(map(_format_node, nodes)))}/{database}", options)


def _format_node(node: tuple[str, int | None]) -> str:
    host, port = node
    if host.endswith(".sock"):
        return quote(host, safe="")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _split(url: str) -> tuple[str, dict[str, object]]:
    """The URL with only the options that PyMongo must check against each other, and all that count."""
    scheme, separator, rest = url.partition("://")
    if not separator or not re.fullmatch(r"[\w+.\-]+", scheme):
        raise InvalidURI("the URL must start with mongodb:// or mongodb+srv://")
    if scheme.lower() not in ("mongodb", "mongodb+srv"):
        raise InvalidURI(f"unknown URL scheme {scheme!r}; use mongodb:// or mongodb+srv://")
    address, _, query = rest.partition("?")
    # An unescaped ? or / in a password would pass parts of it off as hosts, options or the database.
    if "@" in address.partition("/")[2] or "@" in query.partition("=")[0]:
        raise InvalidURI(_ESCAPE)
    query = re.sub(r"([&;])\1+", r"\1", query).strip("&;")
    options: dict[str, object] = {}
    if query:
        split = _discreetly("bad URL", split_options, query, validate=False, normalize=False)
        options = _usable({split.cased_key(name): raw for name, raw in split.items()}, "/" in address)  # type: ignore[attr-defined]
    tidied = {name: values.tidy(name, raw) for name, raw in options.items() if name.lower() not in values.SECRET}
    plain = {name: value for name, value in tidied.items() if isinstance(value, str | int)}
    return f"{scheme.lower()}://{address}?{urlencode(plain)}".removesuffix("?"), options


def _usable(options: Mapping[str, object], has_path: bool) -> dict[str, object]:
    """Like PyMongo, warn of a faulty option and go on without it, unless that could make the connection less safe."""
    usable: dict[str, object] = {}
    names = list(options)
    for index, (name, raw) in enumerate(options.items()):
        fault = _fault(name, raw)
        if fault is None:
            usable[name] = raw
            continue
        before_an_at = any("@" in f"{each}{options[each]}" for each in names[index:])
        if before_an_at and not has_path:
            raise InvalidURI(_ESCAPE)
        if before_an_at or any(each.lower() in values.SECRET or "pass" in each.lower() for each in names[:index]):
            fault = f"option {index + 1} of the URL is unknown or bad, and may be part of a password ({_ESCAPE})"
        if _is_a_guard(name.lower()):
            raise InvalidURI(f"{fault}. Ignoring it could weaken TLS or authentication.")
        warnings.warn(f"{fault}. It is ignored.", stacklevel=2)
    return usable


def _fault(name: str, raw: object) -> str | None:
    if name.lower() not in KNOWN:
        return f"unknown option {name!r} in the URL{suggest(name, KNOWN)}"
    try:
        values.check(name, raw)
    except (ConfigurationError, TypeError, ValueError) as fault:
        return str(fault)
    return None


def _is_a_guard(option: str) -> bool:
    if option.startswith("3t."):  # Studio 3T's own notes, some of them about its TLS dialogs
        return False
    return any(map(_GUARDS.search, [option, *difflib.get_close_matches(option, KNOWN, n=1, cutoff=0.65)]))


def _discreetly(what: str, parse: Callable[..., T], *args: object, **kwargs: object) -> T:
    """Call a parser of PyMongo's, whose errors can quote their input."""
    try:
        return parse(*args, **kwargs)
    except (ConfigurationError, ValueError) as fault:
        kind = type(fault)
        text = re.sub(r'".*"|(?<=whitespace character).+', "", str(fault)).strip()
    raise kind(f"{what}: {text}")
