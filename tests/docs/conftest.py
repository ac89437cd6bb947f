import os

import pytest

from tools.postgres import Postgres
from tools.servers import Redis


@pytest.fixture(scope="session")
def environment(mongo):
    with Redis() as redis, Postgres() as postgres:
        yield {**os.environ, "MONGODB_URI": mongo.url, "REDIS_URL": redis.url, "POSTGRES_URL": postgres.url}
