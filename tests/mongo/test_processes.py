"""Forks and native threads. Each runs in an interpreter of its own, so that pytest is not forked."""

import textwrap

import pytest

from tests.support import green, run_program

PRELUDE = """
import multiprocessing, os, sys, time, traceback, pytest, greenpool
from tests.mongo.support import connection_id, failing
from tests.support import Task, eventually, run_all
url, name = sys.argv[1:]
connect = lambda: greenpool.MongoClient(url, appname=name, maxPoolSize=3)
client = connect()
pool, things = greenpool.get_pool(client), client[name].things

def with_os_fork(work):
    if not (child := os.fork()):
        try:
            work()
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    return lambda: os.waitpid(child, 0)[1]

def with_multiprocessing(work):
    (process := multiprocessing.get_context("fork").Process(target=work)).start()
    return lambda: process.join() or process.exitcode
"""


@pytest.fixture
def run(mongo, name):
    return lambda source, *more: run_program(PRELUDE + textwrap.dedent(source).format(*more), mongo.url, name)


@pytest.mark.parametrize("fork", ["with_os_fork", "with_multiprocessing"])
def test_a_fork_with_writes_in_flight_and_queued_repeats_none(run, admin, name, fork):
    admin[name].things.insert_one({"_id": 0, "n": 0})
    program = """
        admin = greenpool.MongoClient(url)
        parents = set(run_all(6, lambda _: connection_id(client)))
        increment = lambda: things.update_one({{"_id": 0}}, {{"$inc": {{"n": 1}}}})

        def child():
            assert greenpool.get_pool(connect()) is pool
            assert pool.stats().waiting == 0
            assert connection_id(client) not in parents
            things.insert_one({{"_id": "child"}})
            time.sleep(1)  # the inherited greenlets have their chance to do harm

        with failing(admin, name, ["update"], times=3, blockConnection=True, blockTimeMS=500) as entered:
            writers = [Task(increment) for _ in range(10)]
            entered(3)
            wait = {}(child)
        assert [writer.result().modified_count for writer in writers] == [1] * 10
        assert wait() == 0
    """
    run(program, fork)
    assert list(admin[name].things.find()) == [{"_id": 0, "n": 10}, {"_id": "child"}]


def test_a_child_leaves_its_parents_transaction_and_cursor_alone(run):
    run(
        """
        things.insert_many({{"_id": number}} for number in range(10))
        cursor = things.find(batch_size=2)
        next(cursor)
        session = client.start_session()
        session.start_transaction()
        things.insert_one({{"_id": "parent"}}, session=session)

        def child():
            with pytest.raises(greenpool.PoolClosed, match="fork"):
                things.insert_one({{"_id": "child"}}, session=session)
            with pytest.raises(greenpool.PoolClosed, match="fork"):
                list(cursor)
            cursor.close()
            session.end_session()
            assert things.count_documents({{}}) == 10
            greenpool.close_all()

        assert with_os_fork(child)() == 0
        session.commit_transaction()
        assert len(list(cursor)) >= 9
        assert things.count_documents({{}}) == 11
        """
    )


def test_forks_under_load_cost_the_parent_no_error(run):
    run(
        """
        things.insert_one({{"_id": 0, "n": 0}})
        parent, stop = os.getpid(), False

        def transact(number):
            done = 0
            while not stop and os.getpid() == parent:
                with client.start_session() as session, session.start_transaction():
                    things.insert_one({{"by": number}}, session=session)
                things.update_one({{"_id": 0}}, {{"$inc": {{"n": 1}}}}) if os.getpid() == parent else None
                done += 1
            return done

        loops = [Task(transact, number) for number in range(12)]
        for _ in range(5):
            assert with_os_fork(lambda: (things.find_one(), time.sleep(0.1)))() == 0
        stop = True
        total = sum(loop.result() for loop in loops)
        assert things.find_one(0)["n"] == things.count_documents({{"by": {{"$exists": True}}}}) == total > 0
        """
    )


@green
@pytest.mark.parametrize("first_user", ["ends", "idles", "is a greenlet"])
def test_native_threads_with_hubs_of_their_own_share_the_key(run, first_user):
    run(
        """
        from greenpool.runtime import thread
        results, hold = [], thread.allocate_lock()
        hold.acquire()

        def native(idle):
            try:
                assert greenpool.get_pool(connect()) is pool
                results.append({{connection_id(client) for _ in range(5)}})
            except BaseException:
                traceback.print_exc()
            if idle:
                hold.acquire()  # its hub stands still from here on

        if {0!r} == "is a greenlet":
            connection_id(client)
        thread.start_new_thread(native, ({0!r} == "idles",))
        eventually(lambda: results)
        for _ in range(3):
            thread.start_new_thread(native, (False,))
        ours = set(run_all(20, lambda _: connection_id(client)))
        eventually(lambda: len(results) == 4)
        assert all(ours.isdisjoint(theirs) for theirs in results)
        things.insert_one({{}})
        greenpool.close_all()
        assert pool.stats().open == 0
        """,
        first_user,
    )


@green
def test_what_a_thread_drops_before_its_hub_stops_is_cleaned_up_by_another(run):
    run(
        """
        import logging, pymongo
        from greenpool.runtime import thread
        logging.disable(logging.WARNING)
        things.insert_many({{"_id": number}} for number in range(10))
        finished, hold = [], thread.allocate_lock()
        hold.acquire()

        def native():
            session = client.start_session()
            session.start_transaction()
            things.delete_one({{"_id": 0}}, session=session)
            next(things.find(batch_size=2))
            del session
            finished.append(True)
            hold.acquire()

        thread.start_new_thread(native, ())
        eventually(lambda: finished)
        with pymongo.timeout(15):
            assert things.delete_one({{"_id": 0}}).deleted_count == 1
            for _ in range(6):
                next(things.find(cursor_type=pymongo.CursorType.EXHAUST, batch_size=2))
        """
    )
