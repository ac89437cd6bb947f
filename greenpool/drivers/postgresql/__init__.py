"""The PostgreSQL driver, on psycopg 3."""

from greenpool.drivers.postgresql import seam

seam.check()  # before the imports that an unsupported psycopg would fail less clearly

from greenpool.drivers.postgresql.scheme import PostgresScheme  # noqa: E402

__all__ = ["PostgresScheme"]
