"""Clients and queries that the drivers' tests share."""

import contextlib
import signal
import socket

import pg8000.dbapi

from greenpool import get_pool
from greenpool.drivers.dbapi import DBAPI
from tests.support import eventually
from tools.servers import HOST


class LineClient:
    """A client that greenpool knows nothing about. It speaks just enough of Redis's protocol."""

    def __init__(self, port):
        self.socket = socket.create_connection((HOST, port))
        self.lines = self.socket.makefile("rb")

    def ask(self, *commands):
        """The last line of the last reply."""
        self.socket.sendall("".join(f"{command}\r\n" for command in commands).encode())
        for _ in commands:
            line = self.lines.readline()
            if line.startswith(b"$"):
                line = self.lines.readline()
            if not line:
                raise ConnectionError("closed")
        return line.decode().strip()

    def close(self):
        self.lines.close()
        self.socket.close()


def pg8000_pool(postgres, **options):
    return get_pool(DBAPI(pg8000.dbapi.connect), host=HOST, **{"user": "postgres", "port": postgres.port} | options)


def run(connection, query, *parameters):
    """The first value of the result, if it has one, through the DB-API alone."""
    cursor = connection.cursor()
    cursor.execute(query, parameters)
    return cursor.fetchall()[0][0] if cursor.description else None


def terminate(admin, backends):
    for backend in backends:
        run(admin, "SELECT pg_terminate_backend(%s)", backend)
    eventually(lambda: not run(admin, "SELECT count(*) FROM pg_stat_activity WHERE pid = ANY(%s)", list(backends)))


def blocked_backends(admin):
    return run(admin, "SELECT count(*) FROM pg_locks WHERE NOT granted")


@contextlib.contextmanager
def barrier(admin):
    """Yields a query that stays in the server until the block ends."""
    run(admin, "SELECT pg_advisory_lock(1)")
    try:
        yield "SELECT 1 FROM pg_advisory_xact_lock_shared(1)"
    finally:
        run(admin, "SELECT pg_advisory_unlock(1)")


class TimeLimit(Exception):
    """Like Celery's soft time limit: an ordinary exception, from a signal handler."""


def hit_time_limit():
    """Raise `TimeLimit` right here, from a real signal's handler."""

    def handler(*_):
        raise TimeLimit

    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
