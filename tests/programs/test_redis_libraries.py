"""Libraries that reach Redis by themselves, with one setting changed, beside the same on redis-py's pool."""

import json

import pytest

from tests.support import run_program

PRELUDE = """
import json, sys, redis, greenpool
from greenpool.drivers.redis import ConnectionPool
from tests.support import run_all
url, name = sys.argv[1:]
admin = redis.Redis.from_url(url)

def compared(scenario, theirs, ours):
    '''The outcome that both must have, and the connections that each has made.'''
    outcomes, connects = [], []
    for each in (theirs, ours):
        before = admin.info("stats")["total_connections_received"]
        outcomes.append(scenario(each))
        connects.append(admin.info("stats")["total_connections_received"] - before)
    assert outcomes[0] == outcomes[1], outcomes
    print(json.dumps([outcomes[0], *connects]))
"""


@pytest.fixture
def run(redis_server, name):
    def run(source):
        printed = run_program(PRELUDE + source, redis_server.url, name, runtime="gevent")
        return [json.loads(line) for line in printed.splitlines()]

    return run


DJANGO = """
from django.conf import settings
from django.core.cache import caches

def cache_of(backend, **options):
    return {"BACKEND": backend, "LOCATION": url + "/1", "KEY_PREFIX": name, "OPTIONS": options}

BUILT_IN, DJANGO_REDIS = "django.core.cache.backends.redis.RedisCache", "django_redis.cache.RedisCache"
OURS = "greenpool.drivers.redis.ConnectionPool"
settings.configure(CACHES={
    "django": cache_of(BUILT_IN),
    "django on ours": cache_of(BUILT_IN, pool_class=OURS, max_connections=10),
    "django-redis": cache_of(DJANGO_REDIS),
    # It keeps one pool for each URL.
    "django-redis on ours": cache_of(
        DJANGO_REDIS, CONNECTION_POOL_CLASS=OURS, CONNECTION_POOL_KWARGS={"max_connections": 10}
    ) | {"LOCATION": url + "/2"},
})

def requests(alias):
    def request(number):
        cache, key = caches[alias], f"{alias}:{number}".replace(" ", "-")
        cache.set(key, {"number": number}, 60)
        cache.set_many({key + "count": number, key + "other": None})
        outcome = [cache.get(key), cache.add(key, 0), cache.incr(key + "count"), len(cache.get_many([key, "none"]))]
        outcome += [cache.touch(key), cache.delete(key), cache.get(key, "gone")]
        cache.close()
        return outcome
    return run_all(60, request)

compared(requests, "django", "django on ours")
compared(requests, "django-redis", "django-redis on ours")
"""


def test_djangos_cache_and_django_redis_share_one_pool_among_greenlets(run):
    results = run(DJANGO)
    assert len(results) == 2
    for outcomes, theirs, ours in results:
        assert outcomes[7] == [{"number": 7}, False, 8, 1, True, True, "gone"]
        assert theirs >= 60 and ours <= 10


FLASK = """
from flask import Flask
from flask_caching import Cache

def requests(client):
    app, calls = Flask("shop"), []
    cache = Cache(app, config={"CACHE_TYPE": "RedisCache", "CACHE_REDIS_HOST": client, "CACHE_KEY_PREFIX": name})

    @app.route("/<int:number>")
    @cache.cached(60)
    def page(number):
        calls.append(number)
        return str(number)

    pages = [run_all(40, lambda number: app.test_client().get(f"/{number}").text) for _ in range(2)]
    return [pages[1], len(calls), cache.clear()]

compared(requests, redis.Redis.from_url(url), greenpool.Redis.from_url(url, max_connections=5))
"""


def test_flask_caching_serves_pages_from_the_pool(run):
    ((outcome, theirs, ours),) = run(FLASK)
    assert outcome == [[str(number) for number in range(40)], 40, True] and theirs >= 40 and ours <= 5


RQ = """
import logging, math, rq
logging.disable(logging.CRITICAL)

# On any client, a stopping worker can lose a race with its subscriber, and then waits out a minute's sleep.
run_in_thread = redis.client.PubSub.run_in_thread
redis.client.PubSub.run_in_thread = lambda self, **options: run_in_thread(self, **options | {"sleep_time": 0.1})

def jobs(client):
    queue = rq.Queue(name, connection=client)
    first, failing = queue.enqueue(math.factorial, 5), queue.enqueue(math.sqrt, -1)
    dependent = queue.enqueue(abs, -3, depends_on=first)
    worker = rq.Worker([queue], connection=client)  # it forks for each job, and subscribes for its orders
    worker.work(burst=True, with_scheduler=True)
    address = worker.ip_address.partition(":")[0]
    return [first.return_value(), failing.get_status().value, dependent.return_value(), address]

compared(jobs, redis.Redis.from_url(url), greenpool.Redis.from_url(url))
compared(jobs, redis.Redis.from_url(url), redis.Redis(connection_pool=ConnectionPool.from_url(url)))
"""


def test_an_rq_worker_runs_its_jobs(redis_server, name):
    printed = run_program(PRELUDE + RQ, redis_server.url, name, runtime="threads")
    assert [json.loads(line)[0] for line in printed.splitlines()] == [[120, "failed", 3, "127.0.0.1"]] * 2


TRACED = """
def requests(client):
    def request(number):
        with trace_of(f"request {number}"):
            client.get(f"{name}:{number}")
            client.pipeline().set(f"{name}:{number}", 1).execute()

    before = admin.info("stats")["total_reads_processed"]
    run_all(30, request)
    reads.append(admin.info("stats")["total_reads_processed"] - before)
    return children_by_parent()

# A new pool each time: its first callers wait for a connection, so the others are sure to find company.
reads, theirs = [], redis.Redis.from_url(url)
compared(requests, theirs, greenpool.Redis.from_url(url))
compared(requests, theirs, redis.Redis(connection_pool=ConnectionPool.from_url(url, suffix="new")))
assert reads[1] < 60 <= reads[0] and reads[3] < 60, reads
"""

OPENTELEMETRY = """
from opentelemetry.instrumentation.redis import RedisInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

provider, exporter = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(exporter))
RedisInstrumentor().instrument(tracer_provider=provider)
trace_of = provider.get_tracer("shop").start_as_current_span

def children_by_parent():
    spans = exporter.get_finished_spans()
    exporter.clear()
    return {
        parent.name: [[each.name, each.attributes["net.peer.port"]] for each in spans if each.parent == parent.context]
        for parent in spans if parent.name.startswith("request")
    }
"""

SENTRY = """
import sentry_sdk
from sentry_sdk.integrations.redis import RedisIntegration

spans = []

class Kept(sentry_sdk.transport.Transport):
    def capture_envelope(self, envelope):
        spans.extend(span for item in envelope.items if item.type == "span" for span in item.payload.json["items"])

sentry_sdk.init(
    "http://key@127.0.0.1/1", transport=Kept, traces_sample_rate=1,
    default_integrations=False, integrations=[RedisIntegration()],
)

def trace_of(title):
    return sentry_sdk.start_span(name=title, parent_span=None)

def children_by_parent():
    sentry_sdk.flush()
    found = {
        parent["name"]: [each["name"].split()[0] for each in spans if each.get("parent_span_id") == parent["span_id"]]
        for parent in spans if parent["name"].startswith("request")
    }
    spans.clear()
    return found
"""


@pytest.mark.parametrize("tracer", [OPENTELEMETRY, SENTRY], ids=["OpenTelemetry", "Sentry"])
def test_each_pipelined_command_has_a_span_in_its_callers_trace(run, tracer):
    results = run(tracer + TRACED)
    assert len(results) == 2
    for children, _, _ in results:
        assert len(children) == 30 and {len(each) for each in children.values()} == {2}


METRICS = """
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from redis.observability import MetricGroup, OTelConfig, get_observability_instance

reader = InMemoryMetricReader()
metrics.set_meter_provider(MeterProvider([reader]))
get_observability_instance().init(OTelConfig(metric_groups=[MetricGroup.COMMAND]))

def timed():
    scopes = [scope for each in reader.get_metrics_data().resource_metrics for scope in each.scope_metrics]
    (durations,) = [each for scope in scopes for each in scope.metrics if each.name == "db.client.operation.duration"]
    return sum(each.count for each in durations.data.data_points if each.attributes["db.operation.name"] == "ECHO")

def echoes(client):
    before = timed()
    run_all(20, client.echo)
    return timed() - before

compared(echoes, redis.Redis.from_url(url), greenpool.Redis.from_url(url))
"""


def test_redis_pys_own_metrics_time_each_command(run):
    assert run(METRICS)[0][0] == 20
