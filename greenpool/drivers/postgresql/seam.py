"""Checks psycopg's version, and the private parts of it that this package uses."""

import psycopg

from greenpool.drivers import seams

_USES = {
    "psycopg": """
        Connection._adapters Connection._autocommit Connection._isolation_level Connection._read_only
        Connection._deferrable Connection._prepared Connection._notice_handlers Connection._notify_handlers
        Connection._num_transactions Connection._tpc Connection.lock Connection._rollback_gen()
        Connection._start_query() Connection._should_cancel() Connection.wait(gen, interval, ...)
        Connection.cancel_safe(timeout) Connection.transaction(savepoint_name, force_rollback)
    """,
    "psycopg._preparing": """
        PrepareManager.prepare_threshold PrepareManager.prepared_max
        PrepareManager.maybe_add_to_cache(query, prep, name)
    """,
    "psycopg._queries": "PostgresQuery.query",
    "psycopg.adapt": "AdaptersMap._loaders AdaptersMap._dumpers AdaptersMap._dumpers_by_oid",
    "psycopg.errors": "finish_pgconn(pgconn)",
    "psycopg.generators": "execute",
    "psycopg.types": "TypesRegistry._registry",
}
# Late in 3.3, psycopg changed how it makes one attempt to connect, and gave `wait` a timeout.
_NEWER = "Connection._connect_attempt(conninfo, timeout) Connection.wait(gen, interval, timeout)"
_OLDER = "Connection._connect_gen(conninfo, ...)"


def check() -> None:
    """Before 3.2.4, a notification that arrives during a query, such as our check, is lost."""
    uses = dict(_USES)
    uses["psycopg"] += _NEWER if hasattr(psycopg.Connection, "_connect_attempt") else _OLDER
    if not any(seams.missing({"psycopg": "Connection.wait(gen, interval, timeout)"})):
        uses["psycopg.errors"] += " _WaitTimeout"
    seams.require("psycopg", psycopg.__version__, "3.2.4", "3", uses)
