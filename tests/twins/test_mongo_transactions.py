"""greenpool ends no transaction that its program could still commit."""

import time

import pymongo
import pytest
from pymongo.errors import PyMongoError

from greenpool.drivers.mongo.transactions import GRACE
from tests.mongo.support import failing, spawn_and_fail, twins
from tests.support import Task, green


@pytest.fixture
def things(make, mongo, name):
    with make(mongo.url, appname=name, maxPoolSize=1) as client:
        yield client[name].create_collection("things")


def begin(things, session=None):
    session = session or things.database.client.start_session()
    session.start_transaction()
    things.insert_one({}, session=session)
    return session


@twins
def test_a_transaction_outlives_the_helpers_that_began_it(things):
    client = things.database.client
    sessions = [
        Task(begin, things, client.start_session()).result(),
        Task(begin, things).result(),
        Task(begin, things, Task(client.start_session).result()).result(),
    ]
    time.sleep(GRACE * 3)
    for session in sessions:
        session.commit_transaction()
    assert things.count_documents({}) == 3


@twins
@green
def test_the_sessions_maker_can_commit_after_its_helper_has_failed(things):
    session = things.database.client.start_session()
    spawn_and_fail(lambda: begin(things, session), "kill")
    time.sleep(GRACE * 3)
    session.commit_transaction()
    assert things.count_documents({}) == 1


@twins
def test_a_commit_that_got_no_connection_in_time_can_be_tried_again(things, admin, name):
    session = begin(things)
    with failing(admin, name, ["ping"], times=1, blockConnection=True, blockTimeMS=int(GRACE * 3000)) as entered:
        holder = Task(things.database.command, "ping")
        entered()
        with pytest.raises(PyMongoError) as caught, pymongo.timeout(0.05):
            session.commit_transaction()
        holder.result()
    assert caught.value.has_error_label("UnknownTransactionCommitResult")
    session.commit_transaction()
    assert things.count_documents({}) == 1
