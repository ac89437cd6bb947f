"""A task that reads one document and writes another. RESULTS is "none", "default" or "thread_safe"."""

import logging
import os

from celery import Celery

from benchmarks.apps.contender import IS_OURS, client

REDIS_URL, RESULTS = os.environ["REDIS_URL"], os.environ["RESULTS"]

app = Celery("bench", broker=REDIS_URL, backend=None if RESULTS == "none" else f"{REDIS_URL}/1")
app.conf.task_default_queue = os.environ["QUEUE"]
app.conf.result_backend_thread_safe = RESULTS == "thread_safe"
app.conf.broker_transport_options = {"max_connections": 1000}  # a full pool fails acknowledgements
for name in ("celery.app.trace", "celery.worker.strategy"):
    logging.getLogger(name).setLevel(logging.WARNING)

if IS_OURS:
    from greenpool.adapters.celery import install

    install(app)


@app.task(name="copy")
def copy():
    text = client.bench.originals.find_one({"_id": 1})["text"]
    client.bench.copies.insert_one({"text": text})
    return len(text)
