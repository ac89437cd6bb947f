import contextlib

import pytest

from tests.programs.support import Broker
from tools.servers import Redis


@pytest.fixture
def broker():
    with Redis() as server, contextlib.closing(Broker(server)) as client:
        yield client


@pytest.fixture
def env(mongo, name):
    return {"MONGODB_URI": mongo.url, "NAME": name}


@pytest.fixture
def worker_env(env, broker):
    return {**env, "REDIS_URL": broker.url}
