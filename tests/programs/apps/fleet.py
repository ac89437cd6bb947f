"""One of several workers on one broker. A file named `stall` in its folder makes its tasks hang."""

import os
import time
from pathlib import Path

from celery import Celery

import greenpool
from greenpool.adapters.celery import install

NAME, STALL = os.environ["NAME"], Path(os.environ["TMPDIR"], "stall")

app = Celery("fleet", broker=os.environ["REDIS_URL"])
app.conf.task_acks_late = True
app.conf.broker_transport_options = {
    "max_connections": 50,
    "visibility_timeout": 3,
    "unacked_mutex_expire": 2,
    "unacked_restore_throttle": 1,
    "polling_interval": 3,  # a green worker looks for lost messages only when a fetch outlasts its own 2 s wait
}
install(app)

pool = greenpool.get_pool(os.environ["MONGODB_URI"], max_size=os.environ["MAX_SIZE"], appname=NAME)


@app.task(name="write")
def write(number):
    while STALL.exists():
        time.sleep(0.1)
    pool.current()[NAME].writes.replace_one({"_id": number}, {"worker": os.getpid()}, upsert=True)
