"""The `postgresql://` and `postgres://` schemes, and libpq's `host=... dbname=...` form."""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from zope.interface import implementer

from greenpool.drivers import urls
from greenpool.drivers.aliases import take_settings
from greenpool.drivers.postgresql import options as reading
from greenpool.drivers.postgresql.connecting import Connector
from greenpool.drivers.postgresql.driver import PostgresDriver
from greenpool.interfaces import IScheme, Recipe
from greenpool.settings import NAMES, Settings, count, read

_CALLABLES = ("row_factory", "cursor_factory", "configure", "reset", "credentials")
_OPTIONS = (*_CALLABLES, "autocommit", "prepare_threshold", "context")  # all others are libpq's
_NO_LIMIT = re.compile(r"\s*(-\d+|\+?0+)(\.0*)?\s*")  # to libpq, a connect_timeout of zero or less
# The variables that say which data a pool reaches. libpq reads the others, such as PGPASSWORD, at each connect.
_TARGET = {
    "host": "PGHOST",
    "hostaddr": "PGHOSTADDR",
    "port": "PGPORT",
    "dbname": "PGDATABASE",
    "user": "PGUSER",
    "options": "PGOPTIONS",
}
_VARIABLES = (*_TARGET.values(), "PGSERVICE", "PGCONNECT_TIMEOUT")


@implementer(IScheme)
class PostgresScheme:
    def parse(self, url: str, options: Mapping[str, Any], settings: Mapping[str, Any]) -> Recipe:
        in_url = reading.read(url)
        keywords = reading.modern(
            (name, value) for name, value in options.items() if value is not None or name == "prepare_threshold"
        )
        known = {*reading.libpq_names(), *_OPTIONS, *NAMES}
        urls.refuse_unknown(in_url, known, "PostgreSQL", url)
        urls.refuse_unknown(keywords, known, "PostgreSQL")
        stated = take_settings({}, in_url, keywords, settings)
        given = in_url | keywords
        if "credentials" in given and (given.get("user") or given.get("password")):
            raise ValueError("give either credentials or a user and password, not both")
        ours = _take_options(given)
        parameters = _read_parameters(given)
        hosts = len(_hosts(parameters))
        timeout = _connect_timeout(stated, hosts)
        normal = Settings().updated(stated)
        # The pool's limit is on the whole connect, with the look-up of names and `configure`.
        normal = dataclasses.replace(normal, connect_timeout=normal.connect_timeout + timeout * hosts)
        identity = (parameters, dict(ours), _environment())
        reset = ours.pop("reset", None)
        driver = PostgresDriver(Connector(parameters, timeout, **ours), reset)
        return Recipe(_label(parameters), identity, normal, lambda _: driver, _environment)


def _environment() -> tuple[str | None, ...]:
    return tuple(map(os.environ.get, _VARIABLES))


def _take_options(given: dict[str, object]) -> dict[str, Any]:
    """Remove the options that are not for libpq."""
    options = {name: given.pop(name) for name in _OPTIONS if name in given}
    if callable(given.get("password")):
        options["password"] = given.pop("password")
    for name in _CALLABLES:
        if name in options and not callable(options[name]):
            raise TypeError(f"{name} must be callable, not {type(options[name]).__name__}")
    if "context" in options and not hasattr(options["context"], "adapters"):
        raise TypeError("context must have adapters, as psycopg.adapt.AdaptersMap does")
    threshold = options.get("prepare_threshold", 5)
    return options | {
        "autocommit": urls.boolean("autocommit", options.get("autocommit", False)),
        "prepare_threshold": None if threshold is None else count("prepare_threshold", threshold, zero=True),
    }


def _read_parameters(given: Mapping[str, object]) -> dict[str, str]:
    parameters = {}
    # A service file outranks the environment, so with one the choice is left to libpq.
    if "service" not in given and "PGSERVICE" not in os.environ:
        parameters = {name: os.environ[variable] for name, variable in _TARGET.items() if variable in os.environ}
    for name, value in given.items():
        if callable(value):
            raise TypeError(f"{name} cannot be a callable; only password can, or use credentials")
        parameters[name] = str(value).strip() if name == "port" else str(value)
        if "\0" in parameters[name]:  # libpq would drop all that follows, sslmode included
            raise ValueError(f"{name} cannot hold a NUL character")
    if not reading.PORTS.fullmatch(parameters.get("port", "")):
        raise ValueError("port must be a number")
    return parameters


def _connect_timeout(stated: dict[str, object], hosts: int) -> float:
    """Remove `connect_timeout`, which as in libpq is the limit for each address."""
    name = "connect_timeout"
    value = stated.pop(name, os.environ.get("PGCONNECT_TIMEOUT") or Settings().connect_timeout / hosts)
    seconds = read(name, None if _NO_LIMIT.fullmatch(str(value)) else value)
    return 2 if seconds == 1 else seconds  # psycopg makes 2 of it


def _hosts(parameters: Mapping[str, str]) -> list[str]:
    return (parameters.get("host") or parameters.get("hostaddr", "")).split(",")


def _label(parameters: Mapping[str, str]) -> str:
    hosts, ports = _hosts(parameters), parameters.get("port", "").split(",")
    servers = []
    for host, port in zip(hosts, ports * len(hosts), strict=False):
        shown = f"[{quote(host, safe=':')}]" if ":" in host else quote(host, safe="")
        servers.append(f"{shown}:{port}" if port else shown)
    return f"postgresql://{','.join(servers)}/{quote(parameters.get('dbname', ''), safe='')}".removesuffix("/")
