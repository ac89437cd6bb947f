"""The one contract, on every driver."""

import uuid
from unittest import SkipTest

import pytest
from zope.interface import implementer

import greenpool
from greenpool.interfaces import IDriver
from greenpool.testing import DriverContract, Relay
from tests.drivers.support import LineClient, pg8000_pool, run, terminate
from tests.support import green, run_program
from tools.servers import HOST


def fresh():
    return uuid.uuid4().hex


class OnRedis(DriverContract):
    @pytest.fixture(autouse=True)
    def _server(self, redis_server, redis_admin):
        self.server, self.admin = redis_server, redis_admin

    def drop(self, identities):
        for identity in identities:
            assert self.admin.client_kill_filter(_id=identity) == 1


class TestRedis(OnRedis):
    def make_pool(self, **settings):
        return greenpool.get_pool(f"redis://{HOST}:{self.route(self.server.port)}", suffix=fresh(), **settings)

    def echo(self, client, text, delay):
        if not delay:
            return client.echo(text).decode()
        return client.pipeline(transaction=False).blpop("nothing", delay).echo(text).execute()[1].decode()

    def identify(self, client):
        return client.client_id()


class TestPlainCallable(OnRedis):
    def make_pool(self, **settings):
        port = self.route(self.server.port)
        return greenpool.Pool(lambda: LineClient(port), check=self.identify, **settings)

    def echo(self, client, text, delay):
        return client.ask(*([f"BLPOP nothing {delay}"] if delay else []), f"ECHO {text}")

    def identify(self, client):
        return int(client.ask("CLIENT ID")[1:])


class OnPostgres(DriverContract):
    @pytest.fixture(autouse=True)
    def _server(self, postgres, postgres_admin):
        self.server, self.admin = postgres, postgres_admin

    def echo(self, client, text, delay):
        return run(client, "SELECT %s::text FROM pg_sleep(%s)", text, delay)

    def identify(self, client):
        return run(client, "SELECT pg_backend_pid()")

    def drop(self, identities):
        terminate(self.admin, identities)


class TestPostgres(OnPostgres):
    def make_pool(self, **settings):
        url = f"postgresql://postgres@{HOST}:{self.route(self.server.port)}/postgres"
        return greenpool.get_pool(url, suffix=fresh(), **settings)


class TestDBAPI(OnPostgres):
    def make_pool(self, **settings):
        return pg8000_pool(self.server, port=self.route(self.server.port), suffix=fresh(), **settings)


class TestMongo(DriverContract):
    checks_idle_connections = False  # nor does PyMongo

    @pytest.fixture(autouse=True)
    def _server(self, mongo):
        self.port = mongo.members[0].port

    def make_pool(self, **settings):
        url = f"mongodb://{HOST}:{self.route(self.port)}/?directConnection=true"
        return greenpool.get_pool(url, suffix=fresh(), **settings)

    def echo(self, client, text, delay):
        if delay:
            client.admin.command("sleep", millis=int(delay * 1000), lock="none")
        return client.admin.command("echo", text)["echo"]["echo"]

    def identify(self, client):
        return client.admin.command("whatsmyuri")["you"]

    def drop(self, identities):
        """MongoDB has no command that does."""
        self.relay.reset([int(identity.rpartition(":")[2]) for identity in identities])

    def test_connections_that_the_server_dropped_are_replaced(self):
        with Relay(self.port) as self.relay:
            self.port = self.relay.port
            super().test_connections_that_the_server_dropped_are_replaced()


class TestTheContractItself:
    """It must fail for a pool that breaks it."""

    def run(self, contract, test):
        contract.setup_method()
        try:
            getattr(contract, test)()
        finally:
            contract.teardown_method()

    @green
    @pytest.mark.parametrize(
        "test",
        [
            "test_a_swallowed_interruption_crosses_no_reply",
            "test_a_storm_of_waiters_loses_no_slot_and_crosses_no_reply",
        ],
    )
    def test_a_driver_that_ignores_interruptions_fails(self, redis_server, test):
        @implementer(IDriver)
        class Careless:
            def connect(self):
                return LineClient(redis_server.port)

            def check(self, client):
                return True

            def reset(self, client, interrupted):
                return True

            def close(self, client):
                client.close()

        contract = TestPlainCallable()
        contract.make_pool = lambda **settings: greenpool.Pool(Careless(), **settings)
        contract.storm_seconds = 15  # it ends at the first fault
        with pytest.raises(AssertionError, match=r"the reply|answered with"):
            self.run(contract, test)

    def test_a_subclass_with_only_the_four_methods_skips_the_network_faults(self, redis_server):
        contract = TestPlainCallable()
        contract.make_pool = lambda **settings: greenpool.Pool(lambda: LineClient(redis_server.port), **settings)
        with pytest.raises(SkipTest, match="route"):
            self.run(contract, "test_connects_that_an_outage_left_silent_keep_nobody_out")

    def test_it_needs_no_pytest_and_no_driver(self):
        run_program("""
            import sys, greenpool.testing
            assert not {"pytest", "pymongo", "redis", "psycopg"} & set(sys.modules)
        """)
