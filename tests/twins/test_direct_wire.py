"""The direct path sends PyMongo's bytes, and gives its results and events."""

import datetime
import random
import re
import uuid
from collections import OrderedDict
from decimal import Decimal
from types import MappingProxyType

import bson
import pymongo
import pytest
from bson.codec_options import CodecOptions, TypeCodec, TypeRegistry
from bson.raw_bson import RawBSONDocument
from pymongo.read_concern import ReadConcern
from pymongo.read_preferences import Nearest, PrimaryPreferred, SecondaryPreferred
from pymongo.server_api import ServerApi
from pymongo.write_concern import WriteConcern

from tests.direct.recorder import command_in
from tests.direct.support import COMMANDS, OPERATIONS, twins  # noqa: F401


class Decimals(TypeCodec):
    python_type, bson_type = Decimal, bson.Decimal128
    transform_python = staticmethod(bson.Decimal128)
    transform_bson = staticmethod(bson.Decimal128.to_decimal)


VALUES = [
    *(None, True, 0, -1, 2**40, bson.Int64(3), 1.5, float("inf"), "", "ü\0", b"\xff", "x" * 40_000),
    *(datetime.datetime(2020, 1, 2), bson.ObjectId("a" * 24), bson.Timestamp(1, 2), bson.Decimal128("1.10")),
    *(bson.MinKey(), bson.Code("1"), bson.DBRef("other", 1), re.compile("a"), [1, [2]], {"a": {"b": []}}),
    *(Decimal("2.5"), uuid.UUID(int=1), 2**70, {1: 2}),  # these may not be encodable
]
HANDLE_OPTIONS = {
    "read_preference": [PrimaryPreferred(), SecondaryPreferred([{"zone": "a"}, {}]), Nearest(max_staleness=120)],
    "read_concern": [ReadConcern("local"), ReadConcern("available")],
    "write_concern": [WriteConcern(1), WriteConcern(1, wtimeout=9000), WriteConcern(5)],
    "codec_options": [
        CodecOptions(bson.SON, tz_aware=True, uuid_representation=4),
        CodecOptions(RawBSONDocument),
        CodecOptions(OrderedDict, type_registry=TypeRegistry([Decimals()])),
    ],
}
COMMON = {"comment": ["why", {"a": 1}, ""], "collation": [{"locale": "fr"}], "hint": ["_id_", [("_id", 1)], "none"]}
PROJECTIONS = [None, {}, [], ["n"], ("n", "v"), {"_id": False}, {"n": 1, "v": 0}, [1], 7]
FIND = {**COMMON, "projection": PROJECTIONS, "skip": [1], "sort": [[("n", -1)]], "max_time_ms": [9000]}
FIND |= {"session": [None], "allow_disk_use": [True], "let": [{"a": 1}], "batch_size": [1, 2], "unknown": [1]}
WRITE = {**COMMON, "let": [{"a": 1}]}
UPDATE = {**WRITE, "upsert": [False, 1], "bypass_document_validation": [True, False]}
MODIFY = {**WRITE, "projection": PROJECTIONS, "sort": [[("n", 1)]], "maxTimeMS": [9000]}


def generated_step(chance):
    def some(options):
        return {name: chance.choice(values) for name, values in options.items() if chance.random() < 0.12}

    number, value = chance.randrange(9), chance.choice(VALUES)
    spec = chance.choice(
        [
            *({"n": number}, {"_id": number}, {"n": {"$gte": number}}, {"v": value}, {}, bson.SON(n=number)),
            *(MappingProxyType({"n": number}), RawBSONDocument(bson.encode({"n": number})), {"n": {"$bad": 1}}),
            *({"query": 1}, {"$query": {"n": number}, "$orderby": {"n": 1}}, None, number),
        ]
    )
    change, fields = {"$set": {"v": value}}, {"n": number, "v": value}
    method, args, options = chance.choice(
        [
            ("find_one", (spec,), {}),
            ("find_one", (spec, chance.choice(PROJECTIONS)), {}),
            ("find_one", (), {"filter": spec, **some(FIND)}),
            ("find", (spec,), some(FIND | {"limit": [2, -2, 3], "no_cursor_timeout": [True]})),
            ("find", (), {"batch_size": 2, **some(COMMON)}),
            ("find_raw_batches", (spec,), some(FIND)),
            ("insert_one", ({"_id": number, **fields},), some({"comment": ["why"], "bypass_document_validation": [1]})),
            ("update_one", (spec, change), some(UPDATE)),
            ("update_one", ({"_id": number}, [change]), {"upsert": True}),
            ("replace_one", (spec, fields), some(UPDATE)),
            ("delete_one", (spec,), some(WRITE)),
            ("find_one_and_update", (spec, change), some(MODIFY | {"return_document": [True]})),
            ("find_one_and_replace", (spec, fields), some(MODIFY)),
            ("find_one_and_delete", (spec,), some(MODIFY)),
            ("count_documents", (spec,), some(COMMON | {"skip": [1], "limit": [2], "maxTimeMS": [9000]})),
            ("distinct", ("n", spec), some({"comment": ["why"]})),
            ("aggregate", ([{"$match": spec}],), some(WRITE | {"batchSize": [0, 2], "allowDiskUse": [True]})),
        ]
    )
    handle_options, limit = some(HANDLE_OPTIONS), chance.choice([None] * 6 + [30, 0])

    def step(items):
        with pymongo.timeout(limit):
            result = getattr(items.with_options(**handle_options), method)(*args, **options)
            if method == "find_raw_batches":
                return [bytes(batch) for batch in result]
            return list(result) if method in ("find", "aggregate") else result

    return step


CLIENTS = {
    "defaults": {},
    "a listener": {"listens": True},
    "one server": {"directConnection": True, "retryWrites": False, "socketTimeoutMS": 30_000},
    "a versioned API": {"server_api": ServerApi("1", strict=False), "timeoutMS": 30_000, "listens": True},
    "compression": {"compressors": "zlib", "readPreference": "nearest", "readConcernLevel": "local", "w": 1},
}


@pytest.mark.parametrize("kind", CLIENTS)
def test_generated_operations_have_the_same_bytes_results_and_events(twins, kind):  # noqa: F811
    chance, options = random.Random(kind), CLIENTS[kind]
    shown, direct = twins.compare([generated_step(chance) for _ in range(250)], **options)
    sent = [next(iter(command_in(message))) for _, messages, _ in shown for message in messages]
    assert set(direct) == {*COMMANDS, "distinct"}
    assert direct == [name for name in sent if name != "killCursors"]
    assert {outcome[0] for outcome, _, _ in shown} == {"returned", "raised"}


def test_what_is_not_covered_goes_the_ordinary_way(twins):  # noqa: F811
    def in_transaction(items):
        with items.database.client.start_session() as session, session.start_transaction():
            items.insert_one({"_id": "in"}, session=session)
            return items.find_one({"_id": "in"}, session=session)

    def bound(items):
        with items.database.client.start_session().bind():
            return [OPERATIONS[name](items) for name in ("update_one", "find_one", "getMore", "count_documents")]

    steps = [
        in_transaction,
        bound,
        lambda items: items.update_many({}, {"$set": {"v": 1}}),
        lambda items: items.insert_many([{"_id": "many"}]).inserted_ids,
        lambda items: list(items.aggregate([{"$out": "copy"}])),
        lambda items: items.database.command("count", "items"),
        lambda items: (
            items.with_options(write_concern=WriteConcern(0)).delete_one({"_id": -1}) and in_transaction(items)
        ),
    ]
    assert twins.compare(steps, listens=True, maxPoolSize=1)[1] == []
    # With no listener, since the reply holds the server's timings.
    assert twins.compare([lambda items: "queryPlanner" in items.find().explain()])[1] == []


def test_large_documents_and_those_that_are_too_large(twins):  # noqa: F811
    def raw_type(items):
        return type(items.with_options(CodecOptions(RawBSONDocument)).find_one({"_id": "big"}).raw)

    too_large = {"text": "x" * (17 << 20)}
    steps = [
        lambda items: items.insert_one({"_id": "big", "text": "x" * (1 << 20)}),
        lambda items: items.find_one("big"),
        raw_type,
        lambda items: items.update_one({"_id": "big"}, {"$set": {"text": "x" * 10_000}}),
        raw_type,
        lambda items: items.insert_one({"_id": 9, **too_large}),
        lambda items: items.find_one(too_large),
        OPERATIONS["update_one"],
    ]
    shown, direct = twins.compare(steps)
    assert [outcome[0] for outcome, _, _ in shown] == ["returned"] * 5 + ["raised"] * 2 + ["returned"]
    assert len(direct) == 7
