"""The `postgresql://` and `postgres://` schemes."""

import functools
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict
from zope.interface import implementer

from greenpool.drivers import urls
from greenpool.drivers.postgresql.driver import PostgresDriver
from greenpool.interfaces import IScheme, Recipe
from greenpool.settings import NAMES, Settings, count

CALLABLES = ("row_factory", "cursor_factory", "configure", "reset")
OPTIONS = (*CALLABLES, "autocommit", "prepare_threshold", "context")  # all others are libpq's
_CREDENTIALS = re.compile(r"\w+://(?:[^@/]*@)?")  # as libpq reads them: a ? or # among them is only text
_JDBC_SSL = re.compile(r"(?<=[?&])ssl=true(?=&|$)")  # libpq rewrites it where it stands, so a later sslmode wins
_PORTS = re.compile(r"\d*(,\d*)*")
_NO_LIMIT = re.compile(r"\s*(-\d+|\+?0+)(\.0*)?\s*")  # to libpq, a connect_timeout of zero or less


@implementer(IScheme)
class PostgresScheme:
    def parse(self, url: str, options: Mapping[str, Any], settings: Mapping[str, Any]) -> Recipe:
        given = _read_url(url) | {name: value for name, value in options.items() if value is not None}
        if options.get("prepare_threshold", 0) is None:
            given["prepare_threshold"] = None
        urls.refuse_unknown(given, {*_libpq_names(), *OPTIONS, *NAMES}, "PostgreSQL")
        in_url = {name: given.pop(name) for name in NAMES & given.keys()}
        stated = in_url | dict(settings)
        if _NO_LIMIT.fullmatch(str(stated.get("connect_timeout"))):
            stated["connect_timeout"] = None
        normal = Settings().updated(stated)
        ours = _read_options({name: given.pop(name) for name in OPTIONS if name in given})
        parameters = {name: str(value).strip() if name == "port" else str(value) for name, value in given.items()}
        if not _PORTS.fullmatch(parameters.get("port", "")):
            raise ValueError("port must be a number")
        driver = PostgresDriver(parameters, normal.connect_timeout, **ours)
        return Recipe(_label(parameters), (parameters, ours), normal, lambda _: driver)


@functools.cache
def _libpq_names() -> frozenset[str]:
    return frozenset(option.keyword.decode() for option in pq.Conninfo.parse(b""))


def _read_url(url: str) -> dict[str, Any]:
    start = _CREDENTIALS.match(url)
    assert start is not None
    address, query = urls.split_query(_JDBC_SSL.sub("sslmode=require", url[start.end() :]))
    try:
        parsed = None if "@" in address else conninfo_to_dict(start[0] + address)
    except psycopg.ProgrammingError:
        parsed = None  # its text quotes the URL
    if parsed is None or not _PORTS.fullmatch(str(parsed.get("port", ""))):
        raise ValueError(f"{urls.ESCAPE}, and the port as a number")
    return {**parsed, **{name: unquote(value) for name, value in query.items()}}


def _read_options(options: dict[str, Any]) -> dict[str, Any]:
    for name in CALLABLES:
        if name in options and not callable(options[name]):
            raise TypeError(f"{name} must be callable, not {type(options[name]).__name__}")
    if "context" in options and not hasattr(options["context"], "adapters"):
        raise TypeError("context must have adapters, as psycopg.adapt.AdaptersMap does")
    threshold = options.get("prepare_threshold", 5)
    return options | {
        "autocommit": urls.boolean("autocommit", options.get("autocommit", False)),
        "prepare_threshold": None if threshold is None else count("prepare_threshold", threshold, zero=True),
    }


def _label(parameters: Mapping[str, str]) -> str:
    hosts = (parameters.get("host") or parameters.get("hostaddr", "")).split(",")
    ports = parameters.get("port", "").split(",")
    servers = []
    for host, port in zip(hosts, ports * len(hosts), strict=False):
        shown = f"[{quote(host, safe=':')}]" if ":" in host else quote(host, safe="")
        servers.append(f"{shown}:{port}" if port else shown)
    return f"postgresql://{','.join(servers)}/{quote(parameters.get('dbname', ''), safe='')}".removesuffix("/")
