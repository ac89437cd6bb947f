"""Which limit bounds which step of a new connection, and authentication after the first."""

import time

import pymongo
import pytest
from pymongo.auth_oidc import OIDCCallback, OIDCCallbackResult
from pymongo.errors import NetworkTimeout, OperationFailure

import greenpool
from tests.mongo.support import PlainClient, failing, twins


@twins
def test_the_socket_timeout_bounds_the_handshake(make, guarded, add_user, name):
    client = make(guarded.url, appname=name, socketTimeoutMS=300, **add_user())
    stall = failing(guarded.root, name, ["saslContinue"], times=1, blockConnection=True, blockTimeMS=1000)
    with client, stall, pytest.raises(NetworkTimeout):
        client.admin.command("ping")


@twins
def test_a_callers_time_limit_lifts_a_tiny_socket_timeout(make, guarded, add_user, name):
    client = make(guarded.url, appname=name, socketTimeoutMS=1, **add_user())
    stall = failing(guarded.root, name, ["saslContinue"], times=1, blockConnection=True, blockTimeMS=20)
    with client, stall, pymongo.timeout(30):
        assert client.admin.command("ping")["ok"]


@twins
def test_the_connect_timeout_does_not_bound_the_handshake(make, guarded, add_user, name):
    client = make(guarded.url, appname=name, connectTimeoutMS=400, **add_user())
    with client, failing(guarded.root, name, ["saslContinue"], times=1, blockConnection=True, blockTimeMS=1700):
        assert client.admin.command("ping")["ok"]
        with failing(guarded.root, name, ["ping"], times=1, blockConnection=True, blockTimeMS=500):
            assert client.admin.command("ping")["ok"]


@twins
def test_an_oidc_callback_has_its_minute(make, guarded, monkeypatch):
    monkeypatch.setattr("greenpool.drivers.mongo.connection.HANDSHAKE", 0.3)
    allowed = []

    class Slow(OIDCCallback):
        def fetch(self, context):
            if make is greenpool.MongoClient and not allowed:
                time.sleep(2)  # beyond every other limit on this connection
            allowed.append(context.timeout_seconds)
            return OIDCCallbackResult("token")

    oidc = {"authMechanism": "MONGODB-OIDC", "authMechanismProperties": {"OIDC_CALLBACK": Slow()}}
    with make(guarded.url, connectTimeoutMS=400, **oidc) as client, pytest.raises(OperationFailure):
        client.admin.command("ping")  # this server knows no OIDC, and says so once it has the token
    assert set(allowed) == {60}


def logins(guarded):
    mechanisms = guarded.root.admin.command("serverStatus")["security"]["authentication"]["mechanisms"]
    return mechanisms["SCRAM-SHA-256"]["authenticate"]["received"]


@pytest.mark.parametrize("way", ["pymongo", "greenpool", "credentials"])
def test_a_server_that_asks_for_reauthentication_gets_it(way, guarded, add_user, name):
    user = add_user()
    options = {"credentials": lambda: tuple(user.values())} if way == "credentials" else user
    with (PlainClient if way == "pymongo" else greenpool.MongoClient)(guarded.url, appname=name, **options) as client:
        client[name].things.find_one()
        if way == "credentials":
            user["password"] = "second"
            guarded.root.admin.command("updateUser", name, pwd="second")
        before = logins(guarded)
        with failing(guarded.root, name, ["find"], times=1, errorCode=391):
            client[name].things.find_one()
        assert logins(guarded) == before + 1
