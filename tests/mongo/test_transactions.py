import threading
import time

import pymongo
import pytest
from pymongo.errors import OperationFailure, PyMongoError
from pymongo.server_api import ServerApi

from greenpool import get_pool
from greenpool.drivers.mongo.transactions import GRACE
from tests.mongo.support import connection_id, failing, open_transactions, spawn_and_fail
from tests.support import Holding, Task, eventually, green, until_stats


@pytest.fixture
def accounts(connect, name, admin):
    collection = connect(maxPoolSize=1)[name].accounts
    collection.insert_one({"_id": "ann", "balance": 0})
    yield collection
    eventually(lambda: open_transactions(admin) == 0)


def deposit(accounts, session=None):
    accounts.update_one({"_id": "ann"}, {"$inc": {"balance": 1}}, session=session)


def begin(accounts):
    session = accounts.database.client.start_session()
    session.start_transaction()
    deposit(accounts, session)
    return session


def assert_rolled_back_and_writable(accounts, admin):
    with pymongo.timeout(10):  # far below the server's own limit of a minute
        deposit(admin[accounts.database.name].accounts)
    assert admin[accounts.database.name].accounts.find_one()["balance"] == 1


@green
@pytest.mark.parametrize("how", ["kill", "raise"])
def test_a_holder_that_dies_with_its_session_still_referenced_is_rolled_back(accounts, admin, how, caplog):
    session = spawn_and_fail(lambda: begin(accounts), how)
    assert_rolled_back_and_writable(accounts, admin)
    assert caplog.text.count("ending a transaction, because its last user was killed or raised") == 1
    with pytest.raises(OperationFailure):
        deposit(accounts, session)
    with pytest.raises(PyMongoError):
        session.commit_transaction()
    assert accounts.find_one()["balance"] == 1


@green
def test_under_a_strict_server_api_too(accounts, connect, admin):
    strict = connect(server_api=ServerApi("1", strict=True))[accounts.database.name].accounts
    session = spawn_and_fail(lambda: begin(strict), "kill")
    assert_rolled_back_and_writable(accounts, admin)
    assert session.in_transaction


@green
def test_the_rollback_does_not_queue_behind_writers_that_it_blocks(accounts, admin):
    session = spawn_and_fail(lambda: begin(accounts), "kill")
    with pymongo.timeout(10):
        deposit(accounts)  # takes the pool's only connection, and waits there for the lock
    assert accounts.find_one()["balance"] == 1
    assert session.in_transaction


def test_a_dropped_session_is_rolled_back_while_its_greenlet_lives(accounts, admin, caplog):
    begin(accounts)
    assert_rolled_back_and_writable(accounts, admin)
    assert "because its session was dropped" in caplog.text


def test_a_living_starter_is_never_touched_whichever_helpers_have_ended(accounts):
    session = begin(accounts)
    Task(deposit, accounts, session).result()
    time.sleep(GRACE * 3)
    session.commit_transaction()
    assert accounts.find_one()["balance"] == 2


def test_a_transaction_can_be_handed_on_by_a_starter_that_ends(accounts):
    handed, taken = [], threading.Event()
    starter = Task(lambda: (handed.append(begin(accounts)), taken.wait(20)))
    (session,) = eventually(lambda: handed)
    deposit(accounts, session)
    taken.set()
    starter.result()
    time.sleep(GRACE * 3)
    session.commit_transaction()
    assert accounts.find_one()["balance"] == 2


@green
@pytest.mark.parametrize("ending", ["commit_transaction", "abort_transaction"])
def test_an_end_that_is_interrupted_in_the_queue_blocks_no_writer(accounts, admin, ending):
    pool, written, full, finished = get_pool(accounts.database.client), *(threading.Event() for _ in range(3))

    def transact():
        session = begin(accounts)
        written.set()
        full.wait(20)
        with pytest.raises(KeyError):
            getattr(session, ending)()
        finished.wait(20)  # it lives on, and keeps its session

    task = Task(transact)
    written.wait(20)
    holding = Holding(pool, connection_id)
    full.set()
    until_stats(pool, waiting=1)
    task.interrupt(KeyError())
    assert_rolled_back_and_writable(accounts, admin)
    finished.set()
    task.result()
    holding.finish()


def test_an_abort_that_times_out_in_the_queue_blocks_no_writer(accounts, admin):
    session = begin(accounts)
    holding = Holding(get_pool(accounts.database.client), connection_id)
    with pymongo.timeout(0.05):
        session.abort_transaction()
    assert_rolled_back_and_writable(accounts, admin)
    holding.finish()


@green
def test_a_session_works_again_after_its_transaction_was_abandoned(accounts, admin, name):
    with failing(admin, name, ["commitTransaction"], times=1, blockConnection=True, blockTimeMS=300) as entered:

        def transact():
            session = begin(accounts)
            with pytest.raises(KeyError):
                session.commit_transaction()
            with session.start_transaction():
                accounts.insert_one({"_id": "bob"}, session=session)
                time.sleep(GRACE * 3)  # through both of the kills that are meant for the old one

        task = Task(transact)
        entered()
        task.interrupt(KeyError())
        task.result()
    assert accounts.find_one("bob")


def test_closing_the_pool_rolls_back_what_its_closer_left_open(accounts, admin):
    session = begin(accounts)
    get_pool(accounts.database.client).close()
    assert_rolled_back_and_writable(accounts, admin)
    session.end_session()
