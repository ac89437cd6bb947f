"""Faults from which PyMongo recovers, or should."""

import time
from dataclasses import replace

import pymongo
import pytest
from greenlet import GreenletExit
from pymongo.errors import OperationFailure, WaitQueueTimeoutError
from pymongo.synchronous.monitor import Monitor

from greenpool import MongoClient, get_pool
from greenpool.drivers.mongo import options
from greenpool.settings import StallTimeout
from greenpool.testing import Relay
from tests.mongo.support import PlainClient, connection_id, failing, twins
from tests.support import Holding, Interruption, Task, eventually
from tools.servers import HOST


def outcomes(things, count):
    for _ in range(count):
        try:
            yield things.find_one()
        except OperationFailure as error:
            yield error.code


def test_a_user_who_is_dropped_and_made_again_costs_one_failure_where_pymongo_is_stuck(guarded, add_user, name):
    user = add_user()
    ours = MongoClient(guarded.url, **user)
    for holding in [Holding(get_pool(ours), connection_id) for _ in range(5)]:
        holding.finish()
    with PlainClient(guarded.url, **user) as plain:
        connection_id(plain)
        guarded.root.admin.command("dropUser", name)
        add_user()
        assert list(outcomes(plain[name].things, 6)) == [13] * 6
        assert list(outcomes(ours[name].things, 6)) == [13] + [None] * 5


@twins
def test_a_command_that_the_user_may_not_run_costs_no_connection(make, guarded, add_user):
    with make(guarded.url, **add_user()) as client:
        own = connection_id(client)
        with pytest.raises(OperationFailure, match="not authorized"):
            client.admin.command("serverStatus")
        assert connection_id(client) == own


@twins
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("kind", [Interruption, GreenletExit])
def test_a_monitor_in_which_a_signal_handler_raised_runs_again(make, kind, mongo, admin, name, monkeypatch):
    run, raised = Monitor._run, []

    def run_or_raise(monitor):
        if monitor._pool.opts.appname == name and not raised:
            raised.append(monitor)
            raise kind
        run(monitor)

    with make(mongo.url, appname=name, heartbeatFrequencyMS=500, serverSelectionTimeoutMS=10_000) as client:
        connection_id(client)
        monkeypatch.setattr(Monitor, "_run", run_or_raise)
        eventually(lambda: raised)
        with failing(admin, name, ["find"], times=1, closeConnection=True):  # only a monitor can find the server again
            assert client[name].things.find_one() is None


@twins
def test_connections_within_the_minimum_are_replaced_before_a_nat_forgets_them(make, mongo):
    idling = {"directConnection": True, "maxIdleTimeMS": 200, "minPoolSize": 2}
    with Relay(mongo.members[0].port) as relay, make(HOST, relay.port, **idling) as client:
        old = connection_id(client)
        relay.forget()
        accepted, forgotten_at = relay.accepted, time.monotonic()
        eventually(lambda: relay.accepted >= accepted + 2 and time.monotonic() - forgotten_at > 0.2)
        with pymongo.timeout(10):
            assert connection_id(client) != old
        relay.reset()


@twins
@pytest.mark.parametrize("limit", [None, 1000])
def test_only_a_limit_of_the_users_ends_a_wait_in_a_queue_that_moves(make, limit, mongo, admin, name, monkeypatch):
    monkeypatch.setattr(options, "DEFAULTS", replace(options.DEFAULTS, acquire_timeout=StallTimeout(1)))
    limited = {"waitQueueTimeoutMS": limit} if limit else {}
    with make(mongo.url, appname=name, maxPoolSize=1, **limited) as client:
        connection_id(client)
        with failing(admin, name, ["ping"], blockConnection=True, blockTimeMS=100):
            errors = [task.join().error for task in [Task(client.admin.command, "ping") for _ in range(16)]]
    assert {isinstance(error, WaitQueueTimeoutError) for error in errors if error} == ({True} if limit else set())
