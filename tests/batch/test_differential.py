"""Every caller's outcome, beside what PyMongo alone gives for the same call."""

import copy
import random
import re
import struct
import uuid
from collections import OrderedDict, UserDict
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import bson
import pytest
from bson import SON, Binary, Code, DBRef, Decimal128, Int64, MaxKey, MinKey, ObjectId, Regex, Timestamp
from bson.binary import UuidRepresentation
from bson.codec_options import CodecOptions, DatetimeConversion, TypeCodec, TypeDecoder, TypeRegistry
from bson.datetime_ms import DatetimeMS
from bson.raw_bson import RawBSONDocument
from greenlet import getcurrent
from pymongo import WriteConcern
from pymongo.errors import AutoReconnect, DuplicateKeyError, OperationFailure, WriteError

from greenpool.drivers.mongo.batch import catalog
from tests.batch.support import finds, inserts, outcome, outcomes_in_turn, outcomes_together, start, together
from tests.mongo.support import PlainClient, failing
from tests.support import eventually, green

pytestmark = green


class Decimals(TypeCodec):
    python_type, bson_type = Decimal, Decimal128

    def transform_python(self, value):
        return Decimal128(value)

    def transform_bson(self, value):
        return value.to_decimal()


def decoder(kind, transform):
    return type("Decoder", (TypeDecoder,), {"bson_type": kind, "transform_bson": staticmethod(transform)})()


def raw(kind, name, value):
    """A document with a field that PyMongo cannot write."""
    field = bytes([kind]) + name + b"\0" + value
    return RawBSONDocument(struct.pack("<i", len(field) + 5) + field + b"\0")


def nested(depth):
    document = {}
    for _ in range(depth):
        document = {"a": document}
    return document


UUID, MOMENT, FAR_OFF = uuid.UUID(int=0x0123456789ABCDEF0123456789ABCDEF), datetime(2020, 1, 2, 3), DatetimeMS(2**60)
CODECS = [
    CodecOptions(),
    CodecOptions(SON, tz_aware=True, uuid_representation=UuidRepresentation.STANDARD),
    CodecOptions(OrderedDict, True, UuidRepresentation.JAVA_LEGACY, tzinfo=timezone(timedelta(hours=3))),
    CodecOptions(RawBSONDocument, uuid_representation=UuidRepresentation.PYTHON_LEGACY),
    CodecOptions(unicode_decode_error_handler="replace", datetime_conversion=DatetimeConversion.DATETIME_AUTO),
    CodecOptions(datetime_conversion=DatetimeConversion.DATETIME_MS),
    CodecOptions(type_registry=TypeRegistry([Decimals(), decoder(str, str.upper)], fallback_encoder=lambda _: "?")),
    CodecOptions(type_registry=TypeRegistry([decoder(dict, lambda value: list(value.items()))])),
]
MERGEABLE_IDS = [
    *(0, 1, -1, 2**31, 2**53, 2**53 + 1, 2**63 - 1, Int64(1), Int64(7), 2**63),
    *("", "a", "A", "1", "a\0b", "é", "e\u0301", "$a", "\ud800", "x" * 2000),
    *(b"", b"a", Binary(b"a"), Binary(b"a", 2), Binary(b"a", 128), Binary(UUID.bytes, 3), Binary(UUID.bytes, 4), UUID),
    *(ObjectId(bytes(12)), ObjectId(b"twelve bytes"), b"twelve bytes", str(ObjectId(bytes(12)))),
    *(MOMENT, MOMENT.replace(microsecond=999), MOMENT.replace(microsecond=1000), MOMENT.replace(tzinfo=UTC)),
]
OTHER_IDS = [
    *(None, True, False, 1.0, 1.5, -0.0, 2.0**53, float("nan"), float("inf"), Decimal128("1.5"), Decimal("2.5")),
    *({}, {"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1.0, "b": 2}, {"$gt": 2**62}, {"$no": 1}, [1], (1,), object),
    *(Timestamp(1, 2), MinKey(), MaxKey(), Code("a"), Code("a", {"b": 1}), DBRef("a", 1), FAR_OFF),
    *(Regex("^xx"), re.compile("^xx")),
]
FIELDS = [
    *({"a": 1, "b": {"c": [1, 2, 3], "d": "text"}, "z": None}, {"z": 1, "b": [{"c": 1, "d": 2}, 5], "a": [4, 5]}, {}),
    *({"a": MOMENT}, {"a": FAR_OFF}, {"a": Binary(UUID.bytes, 3), "z": Binary(UUID.bytes, 4)}, {"a": Decimal128("3")}),
    *({"b": raw(2, b"c", b"\2\0\0\0\xff\0")}, {"a": DBRef("a", 1)}, {"$ref": "a", "$id": 1}, {"a": bytes(70_000)}),
]
PROJECTIONS = [
    *(None, {}, [], ["z", "a"], ("b.c",), {"a"}, ["_id"], {"_id": 1}, {"_id": 0}, {"_id": False, "b.d": True}),
    *({"z": 1, "a": 2}, {"a": 0}, {"_id": 0, "a": 0}, {"_id": 1, "a": 0}, {"a": {"$slice": 1}}, SON(z=1, _id=1)),
    *({"_id": 0, "b.c": {"$slice": [1, 1]}}, {"_id": 1, "a": {"$slice": -1}}, {"z": 1, "a": {"$slice": 1}}),
    *({"_id.a": 1}, {"_id": "$a"}, {"b": {"$elemMatch": {"c": 1}}}, {"a": 1.0}, {"a": {"$literal": UUID}}),
    *({"a": 1, "z": 0}, {"b": 1, "b.c": 1}, {"": 1}, {1: 1}, [1], "a", 5),
]


def store(collection, ids, chance):
    documents = [{"_id": each} | chance.choice(FIELDS) for each in ids]
    outcomes_in_turn(collection.with_options(write_concern=WriteConcern(1)).insert_one, documents)


@pytest.mark.parametrize("seed", range(len(CODECS)))
def test_reads_of_every_type_of_id(connect, admin, name, seen, seed):
    chance, every = random.Random(seed), MERGEABLE_IDS + OTHER_IDS
    ours, plain = (client[name].get_collection("c", CODECS[seed]) for client in (connect(), admin))
    store(admin[name].c, chance.sample(every, len(every) * 3 // 4), chance)
    filters = [{"_id": each} for each in every] + MERGEABLE_IDS
    chance.shuffle(filters)
    assert outcomes_together(ours.find_one, filters) == outcomes_in_turn(plain.find_one, filters)
    assert finds(seen).count(None) < len(OTHER_IDS) + 8 and max(filter(None, finds(seen))) > 20


@pytest.mark.parametrize("seed", range(3))
def test_reads_with_projections_and_mixed_codecs(connect, admin, name, seen, seed):
    chance = random.Random(seed)
    store(admin[name].c, range(12), chance)
    calls = [(chance.choice(CODECS[4:]), chance.randrange(14), each) for each in PROJECTIONS * 6]

    def reader(client):
        return lambda call: client[name].get_collection("c", call[0]).find_one(call[1], projection=call[2])

    assert outcomes_together(reader(connect()), calls) == outcomes_in_turn(reader(admin), calls)
    assert len(list(filter(None, finds(seen)))) >= 15


@pytest.mark.parametrize(
    ("stored", "asked"),
    [
        ({"_id": 1.0}, 1),
        ({"_id": -0.0}, 0),
        ({"_id": Int64(1)}, 1),
        ({"_id": Decimal128("1.00")}, 1),
        (raw(0x0E, b"_id", b"\2\0\0\0a\0"), "a"),
    ],
)
def test_an_id_finds_its_equal_of_another_type(connect, admin, name, stored, asked):
    admin[name].c.insert_one(stored)
    assert admin[name].c.find_one(asked) is not None
    ids = [asked, 5, "b"]
    assert outcomes_together(connect()[name].c.find_one, ids) == outcomes_in_turn(admin[name].c.find_one, ids)


def test_decoders_run_in_their_callers_greenlet(items, seen):
    options = CodecOptions(type_registry=TypeRegistry([decoder(int, lambda _: getcurrent())]))
    assert all(together(lambda n: items.with_options(options).find_one(n)["square"] is getcurrent(), range(3)))
    assert finds(seen) == [3]


def with_collation(database):
    database.create_collection("c", collation={"locale": "en", "strength": 2}).insert_one({"_id": "a"})


def as_view(database):
    database.source.insert_many([{"key": "a", "n": 1}, {"key": "a", "n": 2}, {"key": ["A", "b"]}])
    database.create_collection("c", viewOn="source", pipeline=[{"$set": {"_id": "$key"}}])


def as_time_series(database):
    series = database.create_collection("c", timeseries={"timeField": "at"})
    series.insert_many({"_id": "a", "at": MOMENT, "n": n} for n in range(2))


@pytest.mark.parametrize("create", [with_collation, as_view, as_time_series])
def test_other_kinds_of_collection_go_the_ordinary_way(connect, admin, name, seen, create):
    create(admin[name])
    ids = ["a", "A", "b"]
    for _ in range(2):
        assert together(connect()[name].c.find_one, ids) == [admin[name].c.find_one(each) for each in ids]
    assert (finds(seen), len(seen.named("listCollections"))) == ([None] * 6, 1)


@pytest.mark.parametrize("create", [with_collation, as_view, as_time_series])
@pytest.mark.parametrize("ids", [["a", "A"], ["A", "b"]])
def test_a_collection_that_was_replaced_behind_our_back(connect, admin, name, seen, create, ids):
    assert together(connect()[name].c.find_one, ids) == [None, None]
    create(admin[name])
    assert together(connect()[name].c.find_one, ids) == [admin[name].c.find_one(each) for each in ids]
    assert finds(seen)[:2] == [2, 2]


def test_old_facts_are_renewed_after_the_callers_have_their_answers(connect, admin, name, seen):
    ours = connect()[name].c
    together(ours.find_one, [1, 2])
    with_collation(admin[name])
    catalog.recall(ours).learned -= catalog.FRESH_FOR
    together(ours.find_one, [1, 2])
    eventually(lambda: not catalog.recall(ours).is_plain)
    assert [event.command_name for event in seen.events] == ["listCollections", "find", "find", "listCollections"]


def test_a_user_who_may_not_list_collections_goes_the_ordinary_way(items, admin, name, seen):
    with failing(admin, name, ["listCollections"], errorCode=13):
        for _ in range(2):
            assert [each["_id"] for each in together(items.find_one, range(3))] == [0, 1, 2]
    assert (finds(seen), len(seen.named("listCollections"))) == ([None] * 6, 1)


def compare_inserts(ours, plain, documents, prepare=lambda: None, **options):
    """Insert with each into the same, emptied collection. Returns the outcomes, which must be equal."""

    def run(collection, in_some_way):
        plain.database.drop_collection(plain.name)
        prepare()
        copies = copy.deepcopy(documents)
        outcomes = in_some_way(lambda each: collection.insert_one(each, **options), copies)
        stored = plain.with_options(CodecOptions(RawBSONDocument)).find()
        return outcomes, sorted(bytes(each.raw) for each in stored)

    merged = run(ours, outcomes_together)
    assert merged == run(plain, outcomes_in_turn)
    return merged[0]


@pytest.mark.parametrize("seed", range(len(CODECS)))
def test_inserts_of_every_type_of_id(connect, admin, name, seen, seed):
    chance = random.Random(seed)
    concern = [WriteConcern(1), WriteConcern(1, j=False)][seed % 2]
    ours, plain = (each[name].get_collection("c", CODECS[seed], write_concern=concern) for each in (connect(), admin))
    kinds = [dict, dict, SON, OrderedDict, UserDict]
    documents = [chance.choice(kinds)(chance.choice(FIELDS) | {"_id": each}) for each in (MERGEABLE_IDS + OTHER_IDS)]
    documents += [*chance.choices(documents, k=15), RawBSONDocument(bson.encode({"_id": "raw"})), "text", {1: 1}]
    chance.shuffle(documents)
    outcomes = compare_inserts(ours, plain, documents)
    assert {DuplicateKeyError, WriteError} <= {each[1] for each in outcomes if each[0] == "raised"}
    assert len(inserts(seen)) == 1


@pytest.mark.parametrize("bypass", [None, False, True])
@pytest.mark.parametrize("concern", [WriteConcern(), WriteConcern("majority", j=True), WriteConcern(2)])
def test_inserts_with_validators_unique_indexes_and_write_concerns(connect, admin, name, seen, bypass, concern):
    def prepare():
        schema = {"$jsonSchema": {"properties": {"age": {"minimum": 0}}}}
        admin[name].create_collection("c", validator=schema).create_index("mail", unique=True)

    chance = random.Random(repr((bypass, concern)))
    mails = [*"abcdef", FAR_OFF, MOMENT, Binary(UUID.bytes, 4)]
    documents = [{"_id": n, "mail": chance.choice(mails), "age": chance.randrange(-1, 3)} for n in range(20)]
    ours, plain = (each[name].get_collection("c", CODECS[1], write_concern=concern) for each in (connect(), admin))
    outcomes = compare_inserts(ours, plain, documents, prepare, bypass_document_validation=bypass)
    assert DuplicateKeyError in [each[1] for each in outcomes]
    assert inserts(seen) == [20]


@pytest.mark.parametrize(
    "bad",
    [nested(190), nested(250), raw(0x77, b"a", b"1"), Binary(b"bad", 7), bytes(17 << 20)],
    ids=["deep", "too deep to read", "malformed", "bad column", "huge"],
)
def test_a_document_that_the_server_refuses_fails_only_its_caller(connect, admin, name, bad):
    documents = [{"_id": 1}, {"_id": 2, "bad": bad}, {"_id": 3}]
    merged = [task.join().error for task in start(connect()[name].c.insert_one, documents)]
    assert list(admin[name].c.find().sort("_id")) == documents[::2]
    assert merged[0] is merged[2] is None
    assert (type(merged[1]), getattr(merged[1], "code", None)) == outcome(admin[name].c.insert_one, documents[1])[1:3]


def test_errors_that_overflow_the_reply_leave_the_outcome_unknown(connect, admin, name, seen):
    admin[name].create_collection("c", validator={"a": {"$in": ["good", "x" * 1_000_000]}})
    tasks = start(connect()[name].c.insert_one, [{"a": "good"}] + [{"a": "bad"} for _ in range(20)])
    assert {type(task.join().error) for task in tasks} == {AutoReconnect}
    assert (inserts(seen), admin[name].c.count_documents({})) == ([21], 1)


@pytest.mark.parametrize(
    "how",
    [
        {"errorCode": 13},
        {"errorCode": 50},
        {"errorCode": 10107, "errorLabels": ["Custom"]},
        {"writeConcernError": {"code": 64, "errmsg": "late", "errInfo": {"wtimeout": True}}},
        {"writeConcernError": {"code": 100, "errmsg": "cannot"}, "errorLabels": ["Custom"]},
    ],
)
def test_a_failed_command_gives_each_caller_pymongos_error(items, mongo, admin, name, seen, how):
    def facts(error):
        return error and (type(error), getattr(error, "code", 0), error.timeout, error.has_error_label("Custom"))

    def errors(collection, first):
        tasks = start(lambda n: collection.insert_one({"_id": n}), [1, first, first + 1])
        return [task.join().error for task in tasks + start(collection.find_one, range(3))]

    with PlainClient(mongo.url, appname=name) as client, failing(admin, name, ["insert", "find"], **how):
        merged = errors(items, 50)
        assert list(map(facts, merged)) == list(map(facts, errors(client[name].items, 60)))
    raised = list(filter(None, merged))
    assert all(isinstance(error, OperationFailure | AutoReconnect) for error in raised)
    assert len({id(error) for error in raised}) == len({id(error.details) for error in raised}) >= 3
    assert inserts(seen) == [3]
    assert items.database.client.topology_description.has_writable_server()
