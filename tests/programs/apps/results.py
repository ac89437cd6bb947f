"""An app whose results go to a Redis of their own. CONTENDER is "plain" or "greenpool"."""

import json
import os
import time

import redis
from celery import Celery

CONTENDER = os.environ["CONTENDER"]

app = Celery("results", broker=os.environ["REDIS_URL"], backend=os.environ["RESULTS_URL"])
app.conf.task_default_queue = os.environ.get("QUEUE", CONTENDER)
app.conf.broker_transport_options = json.loads(os.environ.get("TRANSPORT", '{"max_connections": 1000}'))
board = redis.Redis(connection_pool=redis.BlockingConnectionPool.from_url(os.environ["REDIS_URL"]))

if CONTENDER == "greenpool":
    from greenpool.adapters.celery import install

    install(app)


@app.task(name="echo")
def echo(value):
    return value


@app.task(name="total")
def total(values):
    return sum(values)


@app.task(name="fail")
def fail():
    raise KeyError("on purpose")


@app.task(name="relay")
def relay(value):
    return echo.delay(value).get(timeout=60)


def when_told(signal):
    """Its signal is a key on the broker's server, where it also counts its starts."""
    board.incr(f"started:{signal}")
    while not board.exists(signal):
        time.sleep(0.05)
    return signal


app.task(name="when_told_once")(when_told)
when_told = app.task(name="when_told", acks_late=True)(when_told)
