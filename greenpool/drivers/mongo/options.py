"""Reads a MongoDB URL and its keywords into one normal form, strictly, and with no secret in any error."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from bson.codec_options import DatetimeConversion, TypeRegistry
from pymongo import common
from pymongo.errors import ConfigurationError, InvalidURI
from pymongo.read_preferences import _MONGOS_MODES, _ServerMode
from pymongo.server_api import ServerApi
from pymongo.uri_parser_shared import _validate_uri, split_hosts, split_options

from greenpool import settings as pool_settings
from greenpool.settings import UNLIMITED, Settings

DEFAULTS = Settings(max_size=100)
SETTINGS = {
    "maxpoolsize": "max_size",
    "minpoolsize": "min_size",
    "waitqueuetimeoutms": "acquire_timeout",
    "maxconnecting": "max_connecting",
    "connecttimeoutms": "connect_timeout",
    "maxidletimems": "max_idle",
}
_SECRET = {"username", "password", "tlscertificatekeyfilepassword", "authmechanismproperties"}
_CHOICES = {
    "readpreference": _MONGOS_MODES,
    "uuidrepresentation": tuple(common._UUID_REPRESENTATIONS),
    "datetime_conversion": tuple(DatetimeConversion.__members__),
    "servermonitoringmode": ("auto", "stream", "poll"),
    "w": ("majority",),
}
_NO_VALUE = {"document_class": dict, "tz_aware": False}
_OUR_OPTIONS = {*pool_settings.NAMES, "batch", "credentials", "persistent", "suffix"}
_boolean = common.validate_boolean_or_string
_ESCAPE = "the user name and password in the URL must be escaped; use urllib.parse.quote_plus"


@dataclass(frozen=True, repr=False)
class Target:
    """Where to connect and how, apart from the pool's settings."""

    url: str  # with no credentials and no options
    is_srv: bool
    keywords: dict[str, Any]  # as PyMongo's constructor takes them
    values: dict[str, Any]  # the same options, in a form in which equal ones are equal
    credentials: Callable[[], tuple[str, str]] | None
    batch: bool


def read(
    host: str | Sequence[str], port: int | str, options: Mapping[str, Any], settings: Mapping[str, Any]
) -> tuple[Target, Settings]:
    url, is_srv, in_url = _read_hosts(host, port)
    given = dict(options)
    credentials = given.pop("credentials", None)
    batch = given.pop("batch", None) or False
    batch = _checked("batch", "batch", _tidy("batch", batch, _boolean), _boolean)
    keywords, values = _validate(in_url)
    keywords_given, values_given = _validate(given)
    # A keyword replaces the URL's option of the same name. Under its other name it must agree.
    _validate({name.lower(): value for name, value in (in_url | given).items() if name.lower() in ("tls", "ssl")})
    keywords |= keywords_given
    values |= values_given
    if credentials is not None and not callable(credentials):
        raise TypeError(f"credentials must be callable, not {type(credentials).__name__}")
    if credentials is not None and (values.get("username") or values.get("password")):
        raise ConfigurationError("give either credentials or a username and password, not both")

    merged = dict(settings)
    for option, name in SETTINGS.items():
        if option in values:
            value = values.pop(option)
            del keywords[option]
            if name not in settings:
                merged[name] = value
            elif option in values_given and len({pool_settings.read(name, v) for v in (value, settings[name])}) > 1:
                raise ConfigurationError(f"{name} and {option} are the same setting, but have different values")
    for option, value in list(values.items()):
        if option == "connect" or value is None or value is _NO_VALUE.get(option) or value == []:
            del keywords[option], values[option]
    return Target(url, is_srv, keywords, values, credentials, batch), DEFAULTS.updated(merged)


def settings_as_keywords(settings: Settings) -> dict[str, Any]:
    """So that `client.options` and pool events tell the truth, and monitors have the connect timeout."""
    keywords: dict[str, Any] = {}
    for option, name in SETTINGS.items():
        value = getattr(settings, name)
        if value == getattr(DEFAULTS, name) or (value, name) in ((0, "acquire_timeout"), (UNLIMITED, "max_connecting")):
            continue
        keywords[option] = None if value >= 1e6 else value * 1000 if option.endswith("ms") else value
    return keywords


def _read_hosts(host: str | Sequence[str], port: int | str) -> tuple[str, bool, dict[str, Any]]:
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
    parsed: dict[str, Any] = {}
    options: dict[str, Any] = {}
    for entity in map(str.strip, entities):
        if "/" in entity:
            parsed, options = _read_url(entity, port)
            nodes.update(parsed["nodelist"])
        elif "@" in entity:
            raise InvalidURI("a host with a user name must be a URL that starts with mongodb://")
        else:
            nodes.update(_discreetly("bad host", split_hosts, entity, port))
    if not nodes:
        raise ConfigurationError("need to specify at least one host")
    options |= {name: parsed[name] for name in ("username", "password") if parsed.get(name)}
    database = quote(parsed.get("database") or "", safe="")
    if parsed.get("fqdn"):
        if len(entities) > 1:
            raise ConfigurationError("a mongodb+srv:// URL cannot be mixed with other hosts")
        return f"mongodb+srv://{parsed['fqdn']}/{database}", True, options
    return f"mongodb://{','.join(sorted(map(_format_node, nodes)))}/{database}", False, options


def _format_node(node: tuple[str, int | None]) -> str:
    host, port = node
    if host.endswith(".sock"):
        return quote(host, safe="")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _read_url(url: str, port: int) -> tuple[dict[str, Any], dict[str, Any]]:
    scheme, separator, rest = url.partition("://")
    if not separator or not re.fullmatch(r"[\w+.\-]+", scheme):
        raise InvalidURI("the URL must start with mongodb:// or mongodb+srv://")
    if scheme.lower() not in ("mongodb", "mongodb+srv"):
        raise InvalidURI(f"unknown URL scheme {scheme!r}; use mongodb:// or mongodb+srv://")
    address, _, query = rest.partition("?")
    path = address.partition("/")[2]
    # An unescaped ? or / in a password would pass parts of it off as hosts, options or the database.
    if "@" in path or "@" in query.partition("=")[0]:
        raise InvalidURI(_ESCAPE)
    parsed = _discreetly("bad URL", _validate_uri, f"{scheme.lower()}://{address}", port)
    query = re.sub(r"([&;])\1+", r"\1", query).strip("&;")
    if not query:
        return parsed, {}
    options = _discreetly("bad URL", split_options, query, validate=False, normalize=False)
    named = {options.cased_key(name): value for name, value in options.items()}
    for name in named:
        if name.lower() not in common.URI_OPTIONS_VALIDATOR_MAP:
            raise _unknown(name, common.URI_OPTIONS_VALIDATOR_MAP, " in the URL")
    return parsed, named


def _discreetly(what: str, parse: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a parser of PyMongo's, whose errors can quote their input."""
    try:
        return parse(*args, **kwargs)
    except (ConfigurationError, ValueError) as fault:
        kind = type(fault)
        text = re.sub(r'".*"|(?<=whitespace character).+', "", str(fault)).strip()
    raise kind(f"{what}: {text}")


def _unknown(name: str, known: Any, where: str = "") -> ConfigurationError:
    return ConfigurationError(f"unknown option {name!r}{where}{pool_settings.suggest(name, known)}")


def _validate(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    keywords: dict[str, Any] = {}
    values: dict[str, Any] = {}
    for name, raw in options.items():
        option = "tls" if name.lower() == "ssl" else name.lower()
        validator = common.VALIDATORS.get(option)
        if validator is None:
            raise _unknown(name, {*common.VALIDATORS, *_OUR_OPTIONS})
        raw = _tidy(option, raw, validator)
        value = _comparable(_checked(name, option, raw, validator))
        if values.setdefault(option, value) != value:
            raise ConfigurationError(f"{name} is given twice, with different values")
        keywords[option] = raw
    return keywords, values


def _tidy(option: str, raw: Any, validator: object) -> Any:
    """Values as people write them, in the spelling that PyMongo insists on."""
    if option in ("waitqueuetimeoutms", "maxidletimems") and raw in (0, "0"):
        return None  # the URL specification's way to say "no limit"
    if isinstance(raw, list | dict):
        return raw.copy()
    if not isinstance(raw, str):
        return raw
    if validator is _boolean:
        return raw.strip().lower()
    if option == "authmechanism":
        return raw.upper()
    return next((choice for choice in _CHOICES.get(option, ()) if choice.lower() == raw.lower()), raw)


def _checked(name: str, option: str, raw: Any, validator: Callable[[str, Any], Any]) -> Any:
    try:
        return validator(name, raw)
    except (ConfigurationError, OSError, TypeError, ValueError) as fault:
        kind = type(fault)
        # A mistyped separator makes the next option, which may be a password, part of this value.
        secret = option in _SECRET or (isinstance(raw, str) and ("=" in raw or "@" in raw))
        detail = "" if secret else f": {fault}"
    raise kind(f"bad value for {name}{detail}")


def _comparable(value: Any) -> Any:
    """PyMongo's option objects count by value, though most of them have no `==` that says so."""
    if isinstance(value, _ServerMode):
        return value.document
    if isinstance(value, ServerApi):
        return [value.version, value.strict, value.deprecation_errors]
    if isinstance(value, TypeRegistry):
        codecs = [[type(codec), vars(codec)] if hasattr(codec, "__dict__") else codec for codec in value.codecs]
        return [codecs, value.fallback_encoder]
    return list(value) if isinstance(value, tuple) else value
