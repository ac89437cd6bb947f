"""Reads a URL or libpq's `name=value` form as libpq does, with errors that quote none of it."""

import functools
import re
from collections.abc import Iterable
from urllib.parse import unquote

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict

from greenpool.drivers import urls
from greenpool.settings import suggest

PORTS = re.compile(r"[\d\s,]*")
_CREDENTIALS = re.compile(r"\w+://(?:[^@/]*@)?")  # as libpq reads them: a ? or # among them is only text
_QUERY_IN_CREDENTIALS = re.compile(r"\?(.*&)?(user|password)=")
_UNKNOWN = re.compile(r'invalid connection option "(\w+)"')
# From the URLs of Prisma, Supabase, Vercel, Rails, Symfony, asyncpg and node-postgres. None of them
# bears on TLS, on the login or on which tables a query sees.
_FOREIGN = (
    *("connection_limit", "pool_timeout", "pgbouncer", "statement_cache_size", "prepared_statement_cache_size"),
    *("supa", "workaround", "pool", "reconnect", "serverversion", "uselibpqcompat"),
)
# These change nothing only with this value.
_FOREIGN_DEFAULTS = {("schema", "public"), ("charset", "utf8"), ("encoding", "utf8"), ("encoding", "unicode")}


@functools.cache
def libpq_names() -> frozenset[str]:
    return frozenset(option.keyword.decode() for option in pq.Conninfo.parse(b""))


def read(text: str) -> dict[str, object]:
    if "\0" in text:
        raise ValueError("a PostgreSQL connection string cannot hold a NUL character")
    start = _CREDENTIALS.match(text)
    return _read_pairs(text) if start is None else _read_url(start[0], text[start.end() :])


def modern(options: Iterable[tuple[str, object]]) -> dict[str, object]:
    """Rewrite the old spellings of `sslmode` where they stand, as libpq does, so that the last one wins."""
    rewritten: dict[str, object] = {}
    for name, value in options:
        if name == "requiressl":
            name, value = "sslmode", "require" if value is True or str(value).startswith("1") else "prefer"
        elif name == "ssl" and value == "true":
            name, value = "sslmode", "require"
        rewritten[name] = value
    return rewritten


def _read_pairs(text: str) -> dict[str, object]:
    try:
        return dict(conninfo_to_dict(text))
    except psycopg.ProgrammingError as error:
        unknown = _UNKNOWN.search(str(error))
    hint = suggest(unknown[1], libpq_names()) if unknown else ""
    raise ValueError(
        "bad PostgreSQL connection string: write only libpq's options, each as name=value, and put a value "
        f"that has spaces in single quotes{hint}"
    )


def _read_url(start: str, rest: str) -> dict[str, object]:
    address, query = urls.split_query(rest)
    # libpq would take a part of a password for the host or the database, which errors show.
    misread = _QUERY_IN_CREDENTIALS.search(start) or ("@" in address and ":" in (start + address).partition("://")[2])
    try:
        parsed = None if misread else conninfo_to_dict(start + address)
    except psycopg.ProgrammingError:
        parsed = None  # its text quotes the URL
    if parsed is None or not PORTS.fullmatch(str(parsed.get("port", ""))):
        raise ValueError(f"{urls.ESCAPE}, and the port as a number")
    options = modern((name, unquote(value)) for name, value in query.items())
    defaults = [name for name, value in options.items() if (name, str(value).lower()) in _FOREIGN_DEFAULTS]
    urls.drop_foreign(options, (*_FOREIGN, *defaults), "PostgreSQL")
    return {**parsed, **options}
