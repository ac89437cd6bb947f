"""The door for multiplexing drivers is enough to meet the whole contract."""

import pytest
from zope.interface import implementer

import greenpool
from greenpool.interfaces import IMultiplexer
from tests.drivers import multiplexer
from tests.drivers.test_contract import OnRedis, fresh
from tests.support import eventually


class TestThirdPartyMultiplexer(OnRedis):
    def make_pool(self, **settings):
        return multiplexer.get_pool(self.server.port, suffix=fresh(), **settings)

    def echo(self, client, text, delay):
        return client.ask(*([f"BLPOP nothing {delay}"] if delay else []), f"ECHO {text}")

    def identify(self, client):
        return int(client.ask("CLIENT ID")[1:])


def test_a_borrow_wakes_a_sleeping_key(redis_server):
    client = multiplexer.get_pool(redis_server.port).client
    pool = greenpool.get_pool(client)
    assert client.ask("ECHO before") == "before"
    greenpool.frameworks.drain(20)
    eventually(lambda: pool.asleep)
    assert client.ask("ECHO after") == "after"


def test_a_broken_multiplexer_is_told_which_members_it_lacks():
    @implementer(IMultiplexer)
    class Forgetful:
        def __init__(self, port):
            pass

        def make_client(self):
            pass

    with pytest.raises(TypeError, match=r"Forgetful breaks IMultiplexer.*errors.*make_client.*make_local"):
        multiplexer.get_pool(1, Forgetful)
