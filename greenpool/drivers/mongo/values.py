"""Checks one MongoDB option's value, with no secret in any error."""

from bson.codec_options import DatetimeConversion, TypeRegistry
from pymongo import common
from pymongo.errors import ConfigurationError
from pymongo.read_preferences import _MONGOS_MODES, _ServerMode
from pymongo.server_api import ServerApi

SECRET = {"username", "password", "tlscertificatekeyfilepassword", "authmechanismproperties"}
_CHOICES = {
    "readpreference": _MONGOS_MODES,
    "uuidrepresentation": tuple(common._UUID_REPRESENTATIONS),  # noqa: SLF001
    "datetime_conversion": tuple(DatetimeConversion.__members__),
    "servermonitoringmode": ("auto", "stream", "poll"),
    "w": ("majority",),
}
_VALIDATORS = common.VALIDATORS | {"batch": common.validate_boolean_or_string}


def tidy(name: str, raw: object) -> object:
    """A value as people write it, in the spelling that PyMongo insists on."""
    option = name.lower()
    if option in ("waitqueuetimeoutms", "maxidletimems") and raw in (0, "0"):
        return None  # the URL specification's way to say "no limit"
    if isinstance(raw, list | dict):
        return raw.copy()
    if not isinstance(raw, str):
        return raw
    if _VALIDATORS[option] is common.validate_boolean_or_string:
        return raw.strip().lower()
    if option == "authmechanism":
        return raw.upper()
    if option == "srvmaxhosts" and raw.strip().isdecimal():
        return int(raw)  # PyMongo uses this keyword as it is given
    return next((choice for choice in _CHOICES.get(option, ()) if choice.lower() == raw.lower()), raw)


def check(name: str, raw: object) -> object:
    """What PyMongo makes of a value, in a form in which equal ones are equal."""
    try:
        return _comparable(_VALIDATORS[name.lower()](name, tidy(name, raw)))
    except (ConfigurationError, OSError, TypeError, ValueError) as fault:
        kind = type(fault)
        # A mistyped separator makes the next option, which may be a password, part of this value.
        secret = name.lower() in SECRET or (isinstance(raw, str) and ("=" in raw or "@" in raw))
        detail = "" if secret else f": {fault}"
    raise kind(f"bad value for {name}{detail}")


def _comparable(value: object) -> object:
    """PyMongo's option objects count by value, though most of them have no `==` that says so."""
    if isinstance(value, _ServerMode):
        return value.document
    if isinstance(value, ServerApi):
        return [value.version, value.strict, value.deprecation_errors]
    if isinstance(value, TypeRegistry):
        codecs, fallback = (vars(value)[name] for name in ("_TypeRegistry__type_codecs", "_fallback_encoder"))
        return [[[type(codec), vars(codec)] if hasattr(codec, "__dict__") else codec for codec in codecs], fallback]
    return list(value) if isinstance(value, tuple) else value
