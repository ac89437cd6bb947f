"""Runs pytest under gevent in redis-py's source folder, with the chosen client in the place of redis-py's."""

import itertools
import sys

from tools.runtimes import patch

patch("gevent")

import pytest
import redis

from greenpool.drivers import redis as ours
from greenpool.drivers.redis import exchange, pipelining
from tools.conformance.common import PYTEST_OPTIONS, confine_to
from tools.servers import HOST

CLIENT, WAY, PORT = sys.argv[1], sys.argv[2], int(sys.argv[3])
URL = f"redis://{HOST}:{PORT}/0"


class Fixtures:
    def pytest_configure(self):
        """Only the clients that the fixtures make are ours: the other tests are about redis-py's classes."""
        conftest = sys.modules["tests.conftest"]
        make = conftest._get_client

        def make_client(kind, request, single_connection_client=True, *args, **options):
            with pytest.MonkeyPatch.context() as patched:
                if CLIENT == "greenpool":
                    patched.setattr(redis, "ConnectionPool", ours.ConnectionPool)
                    kind = ours.Redis if kind is redis.Redis else kind
                    options["suffix"] = next(numbers)  # the tests count on clients that share nothing
                return make(kind, request, single_connection_client and WAY == "single", *args, **options)

        numbers = itertools.count()
        conftest._get_client = make_client


confine_to((HOST, PORT))
options = [f"--{name}={URL}" for name in ("redis-url", "redis-mod-url")]
if WAY == "pooled":
    exchange.FEWEST_CALLERS = 1
    pipelining.Traffic.has_time_to_spare = lambda self: False
    pipelining.Traffic._gather = lambda self, batch, request: batch.start_sender()
    # It sets a password that only a single-connection client can take off again.
    options += ["--deselect", "tests/test_commands.py::TestRedisCommands::test_auth"]
sys.exit(pytest.main([*PYTEST_OPTIONS, *options, "-m", "not onlycluster", *sys.argv[4:]], plugins=[Fixtures()]))
