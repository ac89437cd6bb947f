"""What is merged, and what goes the ordinary way."""

import gc
import threading
import weakref
from collections import Counter
from unittest import mock

import pymongo
import pytest
from bson.codec_options import CodecOptions
from pymongo import ReadPreference, WriteConcern
from pymongo.collection import Collection
from pymongo.database import Database
from pymongo.encryption_options import AutoEncryptionOpts
from pymongo.read_concern import ReadConcern

import greenpool
from greenpool.drivers.mongo.batch import catalog, events, traffic
from greenpool.drivers.mongo.batch.merging import MOST_BYTES, MOST_CALLS
from greenpool.runtime import records
from tests.batch.support import finds, inserts, occupied, settle, stalled, start, together
from tests.support import PATIENCE, Task, eventually, green, run_program

pytestmark = green


def test_reads_in_one_turn_become_one_query(items, seen):
    assert together(lambda n: items.find_one({"_id": n}), [3, 4, 99]) == [
        {"_id": 3, "square": 9},
        {"_id": 4, "square": 16},
        None,
    ]
    assert finds(seen) == [3]


def test_inserts_in_one_turn_become_one_command(items, plain, seen):
    documents = [{"new": number} for number in range(5)]
    results = together(items.insert_one, documents)
    assert [result.inserted_id for result in results] == [document["_id"] for document in documents]
    assert list(plain.find({"new": {"$exists": True}})) == documents
    assert inserts(seen) == [5]


def test_a_lone_caller_sends_what_pymongo_sends(items, seen, monkeypatch):
    monkeypatch.undo()
    items.find_one(1)
    items.insert_one(document := {"_id": 50})
    find, insert = seen.events
    assert (find.command["filter"], find.command["singleBatch"]) == ({"_id": 1}, True)
    assert insert.command["ordered"] and insert.command["documents"][0] is document


def test_a_few_callers_go_alone_and_those_who_find_a_crowd_are_merged(items, seen, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(events, "MERGED", ())
    together(lambda _: items.insert_one({}), range(traffic.FEWEST_CALLERS - 1))
    assert set(inserts(seen)) == {None}
    seen.events.clear()
    together(lambda _: items.insert_one({}), range(traffic.FEWEST_CALLERS - 1 + 20))
    assert Counter(inserts(seen)) == {None: traffic.FEWEST_CALLERS - 1, 20: 1}


def test_too_few_calls_are_merged_only_if_they_would_queue(narrow, seen, monkeypatch):
    monkeypatch.setattr(traffic, "FEWEST_CALLS", 3)
    narrow.find_one(1)
    together(narrow.insert_one, [{}, {}])
    together(narrow.insert_one, [{}, {}, {}])
    with occupied(narrow):
        tasks = start(narrow.insert_one, [{}, {}])
        settle()
    assert all(task.result().acknowledged for task in tasks)
    assert inserts(seen) == [None, None, 3, 2]


def test_after_a_vain_look_for_a_batch_some_calls_do_not_look(items, plain, admin, seen, monkeypatch):
    monkeypatch.setattr(traffic, "REST", 3)
    with stalled(admin, plain, "find") as entered:
        tasks = start(items.find_one, [0])
        entered()
        tasks += start(items.find_one, range(5))
        settle()
    assert [task.result()["_id"] for task in tasks] == [0, *range(5)]
    assert Counter(finds(seen)) == {None: 4, 2: 1}


def test_a_mocked_method_is_not_passed_by(items):
    for method in ("find_one", "insert_one"):
        with mock.patch.object(Collection, method, return_value="mocked"):
            assert together(getattr(items, method), [{"_id": 1}] * 3) == ["mocked"] * 3


def test_however_the_collection_was_reached(mongo, plain, name, seen):
    class Subclass(greenpool.MongoClient):
        pass

    arguments = {"host": mongo.url.replace("/?", f"/{name}?"), "batch": True, "event_listeners": [seen]}
    client = greenpool.MongoClient(**arguments)
    ways = [
        client[name].create_collection("a.b"),
        client[name]["a.b"],
        getattr(client, name).a.b,
        client.get_database(name).get_collection("a.b"),
        client.get_default_database().a["b"],
        client[name].with_options(CodecOptions(tz_aware=True)).a.b,
        client[name].a.b.with_options(read_preference=pymongo.read_preferences.Primary()),
        Subclass(**arguments)[name].a.b,
        greenpool.get_pool(client).client[name].a.b,
    ]
    together(lambda n: ways[n].insert_one({"_id": n}), range(9))
    assert together(lambda n: ways[n].find_one(n), range(9)) == [{"_id": n} for n in range(9)]
    assert inserts(seen) == finds(seen) == [9]
    assert repr(ways[0]) == f"Collection(Database({client!r}, {name!r}), 'a.b')"
    assert ways[0] == Collection(Database(client, name), "a.b")


def test_automatic_encryption_merges_nothing(connect, plain, name, seen):
    options = AutoEncryptionOpts({"local": {"key": bytes(96)}}, f"{name}.keys", bypass_auto_encryption=True)
    items = connect(auto_encryption_opts=options)[name].items
    assert together(items.find_one, range(3)) == list(plain.find().limit(3))
    assert finds(seen) == [None] * 3


def test_keys_and_collections_are_kept_apart(connect, plain, name, seen):
    places = [connect()[name].a, connect()[name].b, connect()[name + "x"].a, connect(suffix="other")[name].a]
    together(lambda n: places[n % 4].insert_one({"_id": n}), range(8))
    sent = {(e.database_name, e.command["insert"], *(d["_id"] for d in e.command["documents"])) for e in seen.events}
    assert {(*each[:2], frozenset(each[2:])) for each in sent} == {
        (place.database.name, place.name, frozenset({n, n + 4})) for n, place in enumerate(places)
    }


def test_only_equal_options_are_merged_and_they_are_sent(items, seen):
    reads = [
        lambda n: items.find_one(n),
        lambda n: items.find_one(n, ["square"], session=None),
        lambda n: items.find_one(n, comment="why"),
        lambda n: items.with_options(read_concern=ReadConcern("local")).find_one(n),
        lambda n: items.with_options(read_preference=ReadPreference.NEAREST).find_one(n),
    ]
    writes = [
        lambda: items.insert_one({}),
        lambda: items.insert_one({}, bypass_document_validation=True),
        lambda: items.insert_one({}, comment="why"),
        lambda: items.with_options(write_concern=WriteConcern(1, 9000)).insert_one({}),
    ]
    together(lambda n: reads[n % 5](n), range(10))
    together(lambda n: writes[n % 4](), range(8))
    assert (finds(seen), inserts(seen)) == ([2] * 5, [2] * 4)
    for command, fields in [
        ("find", ["projection", "comment", "readConcern", "$readPreference"]),
        ("insert", ["bypassDocumentValidation", "comment", "writeConcern"]),
    ]:
        assert [sum(field in event.command for event in seen.named(command)) for field in fields] == [1] * len(fields)


@pytest.mark.parametrize(
    "read",
    [
        lambda items, n: items.find_one({"square": n * n}),
        lambda items, n: items.find_one({"_id": n, "square": n * n}),
        lambda items, n: items.find_one({"_id": {"$eq": n}}),
        lambda items, n: items.find_one(float(n)),
        lambda items, n: items.find_one(n, None, 0),
        lambda items, n: items.find_one(n, {"square": "$square"}),
        lambda items, n: items.find_one(n, collation={"locale": "en"}),
        lambda items, n: items.find_one(n, max_time_ms=9000),
        lambda items, n: items.find_one(n, comment={"not": "text"}),
        lambda items, n: items.with_options(read_concern=ReadConcern("linearizable")).find_one(n),
    ],
)
def test_other_reads_go_the_ordinary_way(items, seen, read):
    assert together(lambda n: read(items, n), range(3)) == [{"_id": n, "square": n * n} for n in range(3)]
    assert finds(seen) == [None] * 3


def in_session(client, work):
    with client.start_session() as session:
        work(session=session)


def in_lease(client, work):
    with greenpool.get_pool(client).lease():
        work()


def in_bound_session(client, work):
    with client.start_session() as session, session.bind():
        work()


def without_any_limit(client, work):
    with pymongo.timeout(0):
        work()


BOUND = [in_bound_session] if hasattr(pymongo.client_session.ClientSession, "bind") else []


@pytest.mark.parametrize("surround", [in_session, in_lease, without_any_limit, *BOUND])
def test_a_caller_with_a_context_of_its_own_goes_the_ordinary_way(items, seen, surround):
    def work(**options):
        items.find_one(1, **options)
        items.insert_one({}, **options)

    together(lambda _: surround(items.database.client, work), range(3))
    assert finds(seen) == inserts(seen) == [None] * 3


def test_unacknowledged_writes_go_the_ordinary_way(items, seen):
    results = together(items.with_options(write_concern=WriteConcern(0)).insert_one, [{}, {}, {}])
    assert not any(result.acknowledged for result in results)
    assert inserts(seen) == [None] * 3


def test_callers_that_queue_for_a_connection_are_merged_across_turns(narrow, seen):
    together(narrow.find_one, range(2))
    seen.events.clear()
    tasks = []
    with occupied(narrow):
        for number in range(6):
            tasks += [Task(narrow.find_one, number), Task(narrow.insert_one, {})]
            settle()
    assert [task.result()["_id"] for task in tasks[::2]] == list(range(6))
    assert all(task.result().acknowledged for task in tasks[1::2])
    assert finds(seen) == inserts(seen) == [6]


def test_a_caller_that_queued_alone_keeps_its_place(narrow, seen):
    with occupied(narrow):
        tasks = []
        for work in (narrow.find_one, lambda n: narrow.count_documents({})):
            tasks.append(Task(work, 1))
            settle()
    assert [task.result() for task in tasks] == [{"_id": 1, "square": 1}, 20]
    assert [event.command_name for event in seen.events] == ["ping", "find", "aggregate"]
    assert finds(seen) == [None]


def test_a_read_never_joins_a_query_that_was_sent(items, seen):
    together(items.find_one, range(2))
    replied, go_on = threading.Event(), threading.Event()
    seen.succeeded = lambda event: replied.is_set() or (replied.set(), go_on.wait(PATIENCE))
    early = start(items.find_one, [50, 51])
    assert replied.wait(PATIENCE)
    items.insert_one({"_id": 50})
    assert together(items.find_one, [50, 52]) == [{"_id": 50}, None]
    go_on.set()
    assert [task.result() for task in early] == [None, None]
    assert finds(seen) == [2, 2, 2]


def test_every_caller_reads_its_own_writes(items, seen):
    def work(number):
        for round in range(20):
            key = f"{number}-{round}"
            assert items.find_one(key) is None
            items.insert_one({"_id": key})
            assert items.find_one(key) == {"_id": key}

    together(work, range(20))
    assert len(seen.events) < 20 * 20


def test_each_caller_gets_a_document_of_its_own(items, plain, seen):
    plain.insert_one({"_id": 50, "inner": {"list": []}})
    first, second = together(items.find_one, [50, 50])
    first["inner"]["list"].append(1)
    assert second == {"_id": 50, "inner": {"list": []}}
    assert finds(seen) == [1]


def test_batches_are_bounded_in_count(items, seen):
    numbers = range(100, 110 + 2 * MOST_CALLS)
    together(lambda n: items.insert_one({"_id": n}), numbers)
    assert together(items.find_one, numbers) == [{"_id": n} for n in numbers]
    assert sorted(inserts(seen)) == sorted(finds(seen)) == [10, MOST_CALLS, MOST_CALLS]


def test_batches_are_bounded_in_bytes(items, seen):
    filler, numbers = bytes(MOST_BYTES // 4 - 100), range(100, 172)
    together(lambda n: items.insert_one({"_id": n, "filler": filler}), numbers)
    assert inserts(seen) == [4] * 18
    # Their size is not known before the first reply, which is more than one message can hold.
    for _ in range(2):
        assert together(items.find_one, numbers) == [{"_id": n, "filler": filler} for n in numbers]
    assert (finds(seen), len(seen.named("getMore"))) == ([72] + [4] * 18, 1)


def test_reads_merge_again_once_huge_documents_are_gone(items, plain, seen, monkeypatch):
    plain.insert_many({"_id": n, "filler": bytes(MOST_BYTES)} for n in (50, 51))
    together(items.find_one, [50, 51])
    together(items.find_one, [50, 51])
    monkeypatch.setattr(catalog, "FRESH_FOR", 0)
    together(items.find_one, [1, 2])
    assert finds(seen) == [2, None, None, 2]


def test_many_collections_take_bounded_memory(connect, name, monkeypatch):
    monkeypatch.setattr(catalog, "MOST_COLLECTIONS", 5)
    records(catalog.Catalog).clear()
    database = connect()[name]
    together(lambda n: database[f"c{n // 2}"].find_one(n), range(40))
    assert len(records(catalog.Catalog)) == 5
    places = records(traffic.AllTraffic)
    eventually(lambda: gc.collect() is not None and not any(place[1].startswith(name) for place in places))


def test_batching_keeps_no_client_alive(connect, plain, name):
    items = connect(persistent=False)[name].items
    together(items.find_one, range(3))
    together(items.insert_one, [{}, {}])
    pool = weakref.ref(greenpool.get_pool(items.database.client))
    del items
    eventually(lambda: gc.collect() is not None and pool() is None)


def test_each_hub_merges_its_own_callers(mongo, plain, name):
    run_program(
        """
        import sys, time, greenpool
        from greenpool import runtime as native
        from tests.batch.support import finds, merge_openly, together
        from tests.mongo.support import Commands

        merge_openly()
        seen, results = Commands(), []
        items = greenpool.MongoClient(sys.argv[1], batch=True, event_listeners=[seen])[sys.argv[2]].items

        def work():
            results.append([[each["_id"] for each in together(items.find_one, range(5))] for _ in range(10)])

        for _ in range(2):
            native.thread.start_new_thread(work, ())
        work()
        while len(results) < 3:
            time.sleep(0.01)
        assert results == [[list(range(5))] * 10] * 3 and finds(seen) == [5] * 30, finds(seen)
        """,
        mongo.url,
        name,
    )


def test_plain_threads_go_the_ordinary_way(mongo, plain, name):
    run_program(
        """
        import sys, greenpool
        from tests.batch.support import finds, merge_openly, together
        from tests.mongo.support import Commands

        merge_openly()
        seen = Commands()
        items = greenpool.MongoClient(sys.argv[1], batch=True, event_listeners=[seen])[sys.argv[2]].items
        assert [each["_id"] for each in together(items.find_one, range(10))] == list(range(10))
        assert finds(seen) == [None] * 10
        """,
        mongo.url,
        name,
        runtime="threads",
    )


def test_a_caller_with_a_transaction_open_does_not_share_a_batch_that_waits_for_it(items):
    def transact():
        with items.database.client.start_session() as session, session.start_transaction():
            items.insert_one({"_id": "contested", "by": "transaction"}, session=session)
            rivals = start(items.insert_one, [{"_id": "contested"}, {}])
            items.insert_one({"_id": "audit"})
        return rivals[0]

    assert isinstance(Task(transact).result().join().error, pymongo.errors.DuplicateKeyError)
    assert items.find_one("contested")["by"] == "transaction"


def test_reads_of_a_clustered_collection_are_not_merged(connect, name, seen):
    clustered = connect()[name].create_collection("clustered", clusteredIndex={"key": {"_id": 1}, "unique": True})
    assert together(clustered.find_one, [1, 2, 3]) == [None] * 3
    assert finds(seen) == [None] * 3
