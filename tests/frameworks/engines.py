"""SQLAlchemy engines on the test servers."""

import pytest
import sqlalchemy

from greenpool.adapters.sqlalchemy import FairPool

POOLS = {"QueuePool": sqlalchemy.QueuePool, "FairPool": FairPool}


def ask(connection, query):
    return connection.exec_driver_sql(query).scalar()


def backend(engine):
    with engine.connect() as connection:
        return ask(connection, "SELECT pg_backend_pid()")


@pytest.fixture
def poolclass():
    return FairPool


@pytest.fixture
def create(poolclass, postgres, name):
    """An engine on pg8000, which is pure Python, and so yields on every runtime. Or on another `driver`."""
    made = []

    def create_engine(driver="pg8000", **options):
        url = postgres.url.replace("postgresql", f"postgresql+{driver}")
        arguments = {"application_name": name} | ({"ssl_context": False} if driver == "pg8000" else {})
        made.append(sqlalchemy.create_engine(url, poolclass=poolclass, connect_args=arguments, **options))
        return made[-1]

    create_engine.made = made
    yield create_engine
    for engine in made:
        engine.dispose()
