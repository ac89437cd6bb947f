"""Tracers give each request the same database spans as on PyMongo's client. They export only to memory."""

import sys
from pathlib import Path

import pytest

from tests.support import ROOT, run_program
from tools.servers import HOST, free_port

OPENTELEMETRY = """
from opentelemetry.instrumentation.pymongo import PymongoInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

provider, exporter = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(exporter))
PymongoInstrumentor().instrument(tracer_provider=provider)
request = provider.get_tracer("shop").start_as_current_span

def spans():
    finished = exporter.get_finished_spans()
    exporter.clear()
    return [(each.context.span_id, each.parent and each.parent.span_id, each.name) for each in finished]
"""

SENTRY = """
import sentry_sdk
from sentry_sdk.integrations.pymongo import PyMongoIntegration

sent = []

class Memory(sentry_sdk.transport.Transport):
    def capture_envelope(self, envelope):
        sent.extend(span for item in envelope.items if item.type == "span" for span in item.payload.json["items"])

options = {"traces_sample_rate": 1, "default_integrations": False, "integrations": [PyMongoIntegration()]}
sentry_sdk.init("http://key@127.0.0.1/1", transport=Memory, **options)
request = lambda title: sentry_sdk.start_span(name=title, parent_span=None)

def spans():
    sentry_sdk.flush()
    finished, sent[:] = list(sent), []
    return [(each["span_id"], each.get("parent_span_id"), each["name"].split(":")[0]) for each in finished]
"""

DATADOG = """
import ddtrace
from ddtrace.trace import TraceFilter, tracer

kept = []

class Memory(TraceFilter):
    def process_trace(self, trace):
        # PyMongo shakes hands in the caller, and greenpool in the background.
        kept.extend(each for each in trace if each.resource not in ("pymongo.checkout", "ismaster 1", "hello 1"))

tracer.configure(trace_processors=[Memory()])
request = tracer.trace

def spans():
    finished, kept[:] = list(kept), []
    # A command's parent is its checkout, so the trace stands for the request.
    return [(each.trace_id, each.parent_id and each.trace_id, each.resource) for each in finished]
"""

# Its integration for PyMongo fails from 4.18 on, with or without greenpool. This is the half that still fits.
DATADOG_ON_COMMANDS = """
import ddtrace.contrib.internal.pymongo.patch
from ddtrace.contrib.internal.pymongo import client
client._w(client.Connection.command, client._trace_socket_command)
"""

REQUESTS = """
import os, sys, gevent, pymongo, greenpool

def children_of_each_request(client):
    items = client[sys.argv[2]].items
    items.delete_many({})

    def serve(number):
        with request(f"request {number}"):
            items.insert_one({"_id": number})
            assert items.find_one(number) == {"_id": number}
            items.update_one({"_id": number}, {"$set": {"paid": True}})

    before = client.admin.command("serverStatus")["metrics"]["commands"]["insert"]["total"]
    gevent.joinall([gevent.spawn(serve, number) for number in range(50)], raise_error=True)
    inserts = client.admin.command("serverStatus")["metrics"]["commands"]["insert"]["total"] - before
    finished = spans()
    requests = {span: title for span, _, title in finished if title.startswith("request")}
    children = {title: [each[2] for each in finished if each[1] == span] for span, title in requests.items()}
    return children, inserts

theirs, _ = children_of_each_request(pymongo.MongoClient(sys.argv[1]))
ours = children_of_each_request(greenpool.MongoClient(sys.argv[1]))
assert ours == (theirs, 50), (ours, theirs)
merged, inserts = children_of_each_request(greenpool.MongoClient(sys.argv[1], batch=True))
assert merged == theirs, (merged, theirs)
print(len(theirs), *set(map(len, theirs.values())), "merged" if inserts < 50 else "apart", flush=True)
os._exit(0)  # a monitor's span may be open
"""


@pytest.fixture
def datadog_in_memory(monkeypatch):
    for feature in ("INSTRUMENTATION_TELEMETRY", "REMOTE_CONFIGURATION", "CRASHTRACKING", "TRACE_STATS_COMPUTATION"):
        monkeypatch.setenv(f"DD_{feature}_ENABLED", "false")
    monkeypatch.setenv("DD_TRACE_AGENT_URL", f"http://{HOST}:{free_port()}")


@pytest.mark.parametrize("tracer", [OPENTELEMETRY, SENTRY], ids=["OpenTelemetry", "Sentry"])
def test_tracers_that_listen(mongo, name, tracer):
    assert run_program(tracer + REQUESTS, mongo.url, name, runtime="gevent") == "50 3 merged\n"


def test_datadog_on_a_pymongo_that_it_supports(mongo, name, datadog_in_memory, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{Path(sys.prefix) / 'oldest'}")
    program = DATADOG + "ddtrace.patch(pymongo=True)" + REQUESTS
    assert run_program(program, mongo.url, name, runtime="gevent") == "50 3 apart\n"


@pytest.mark.parametrize(
    "first",
    ["", "import sys, greenpool; greenpool.MongoClient(sys.argv[1]).shop.items.delete_one({})"],
    ids=["before greenpool", "after it"],
)
def test_a_method_whose_code_datadog_has_swapped_is_not_passed_by(mongo, name, datadog_in_memory, first):
    program = DATADOG + first + DATADOG_ON_COMMANDS + REQUESTS
    assert run_program(program, mongo.url, name, runtime="gevent") == "50 2 apart\n"
