"""A task that reads one document and writes another, and one that does nothing."""

import logging
import os

from celery import Celery

from benchmarks.apps.contender import CONTENDER, IS_OURS, client

app = Celery("bench", broker=os.environ["REDIS_URL"])
app.conf.task_default_queue = CONTENDER
app.conf.broker_transport_options = {"max_connections": 1000}  # a full pool fails acknowledgements
for name in ("celery.app.trace", "celery.worker.strategy"):
    logging.getLogger(name).setLevel(logging.WARNING)

if IS_OURS:
    from greenpool.adapters.celery import install

    install(app)


@app.task(name="copy")
def copy():
    client.bench.copies.insert_one({"text": client.bench.originals.find_one({"_id": 1})["text"]})


@app.task(name="empty")
def empty():
    pass
