"""Reads a MongoDB URL and its keywords into one normal form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pymongo.auth_oidc_shared import HUMAN_CALLBACK_TIMEOUT_SECONDS, MACHINE_CALLBACK_TIMEOUT_SECONDS
from pymongo.common import VALIDATORS
from pymongo.errors import ConfigurationError, InvalidURI

from greenpool.drivers.aliases import take_settings
from greenpool.drivers.credentials import Credentials
from greenpool.drivers.mongo import url, values
from greenpool.settings import NAMES, UNLIMITED, Settings, StallTimeout, suggest

DEFAULTS = Settings(max_size=100)
SETTINGS = {
    "maxpoolsize": "max_size",
    "minpoolsize": "min_size",
    "waitqueuetimeoutms": "acquire_timeout",
    "maxconnecting": "max_connecting",
    "connecttimeoutms": "connect_timeout",
    "maxidletimems": "max_idle",
}
OURS = frozenset({*NAMES, "batch", "credentials", "persistent", "suffix"})  # keywords that PyMongo does not take
_SAME_AS_NONE = {"document_class": dict, "tz_aware": False, "event_listeners": [], "compressors": []}


@dataclass(frozen=True, repr=False)
class Target:
    """Where to connect and how, apart from the pool's settings."""

    url: str  # with no credentials and no options
    keywords: dict[str, object]  # as PyMongo's constructor takes them
    values: dict[str, object]  # the same options, in a form in which equal ones are equal
    credentials: Credentials | None
    batch: bool
    limits_handshake: bool  # our `connect_timeout` does, and PyMongo's `connectTimeoutMS` does not

    @property
    def is_srv(self) -> bool:
        return self.url.startswith("mongodb+srv:")


def read(
    host: str | Sequence[str], port: int | str, options: Mapping[str, object], settings: Mapping[str, object]
) -> tuple[Target, Settings]:
    address = url.read(host, port)
    given = dict(options)
    ask = given.pop("credentials", None)
    credentials = None if ask is None else Credentials(ask)
    batch = bool(values.check("batch", given.pop("batch", None) or False))
    in_url, as_keywords = _check(address.options), _check(given)
    merged = take_settings(SETTINGS, in_url, as_keywords, settings, ConfigurationError)
    checked = in_url | as_keywords
    raw = {name.lower(): value for name, value in (*address.options.items(), *given.items())}
    if "ssl" in checked:
        raw["tls"], tls = raw["ssl"], checked.pop("ssl")
        if checked.setdefault("tls", tls) != tls:
            raise InvalidURI("tls and ssl are the same option, but have different values")
    if credentials is not None and (checked.get("username") or checked.get("password")):
        raise ConfigurationError("give either credentials or a username and password, not both")
    stated = {
        option: value
        for option, value in checked.items()
        if option != "connect" and value not in (None, _SAME_AS_NONE.get(option))
    }
    keywords = {option: values.tidy(option, raw[option]) for option in stated}
    target = Target(address.url, keywords, stated, credentials, batch, "connect_timeout" in settings)
    wait = StallTimeout(DEFAULTS.acquire_timeout + callback_allowance(target))
    return target, replace(DEFAULTS, acquire_timeout=wait).updated(merged)


def _check(options: Mapping[str, object]) -> dict[str, object]:
    """Of names that differ only in case the last counts, as in PyMongo. MongoEngine relies on that."""
    for name in options:
        if name.lower() not in VALIDATORS:
            raise ConfigurationError(f"unknown option {name!r}{suggest(name, {*VALIDATORS, *OURS})}")
    return {name.lower(): values.check(name, raw) for name, raw in options.items()}


def callback_allowance(target: Target) -> float:
    """How long PyMongo lets an OIDC callback take, within a connect."""
    if target.values.get("authmechanism") != "MONGODB-OIDC":
        return 0
    properties = target.values.get("authmechanismproperties")
    asks_a_person = isinstance(properties, dict) and "OIDC_HUMAN_CALLBACK" in properties
    return HUMAN_CALLBACK_TIMEOUT_SECONDS if asks_a_person else MACHINE_CALLBACK_TIMEOUT_SECONDS


def settings_as_keywords(settings: Settings) -> dict[str, object]:
    """So that `client.options` and pool events tell the truth, and monitors have the connect timeout."""
    keywords: dict[str, object] = {}
    for option, name in SETTINGS.items():
        value = getattr(settings, name)
        is_default = isinstance(value, StallTimeout) if name == "acquire_timeout" else value == getattr(DEFAULTS, name)
        if is_default or (value, name) in ((0, "acquire_timeout"), (UNLIMITED, "max_connecting")):
            continue
        keywords[option] = None if value >= 1e6 else value * 1000 if option.endswith("ms") else value
    return keywords
