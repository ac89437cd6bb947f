"""The PostgreSQL driver, on psycopg 3."""

from greenpool.drivers.postgresql.scheme import PostgresScheme

__all__ = ["PostgresScheme"]
