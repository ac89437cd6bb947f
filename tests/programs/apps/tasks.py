"""Tasks that take `current()` from a MongoDB pool and from an exclusive one, and never release."""

import os
import socket
import time
from urllib.parse import urlsplit

import redis
from celery import Celery, Task, shared_task, signals
from celery.exceptions import SoftTimeLimitExceeded

import greenpool
from greenpool.adapters.celery import install

REDIS_URL, MONGODB_URI, NAME = os.environ["REDIS_URL"], os.environ["MONGODB_URI"], os.environ["NAME"]


class Line:
    """A client that greenpool knows nothing about. Redis answers each of its questions with the question."""

    def __init__(self):
        address = urlsplit(REDIS_URL)
        self.socket = socket.create_connection((address.hostname, address.port))
        self.replies = self.socket.makefile()

    def ask(self, text):
        self.socket.sendall(f"ECHO {text}\r\n".encode())

    def echo(self, text):
        self.ask(text)
        self.replies.readline()
        return self.replies.readline().strip()

    def close(self):
        self.replies.close()
        self.socket.close()


client = greenpool.MongoClient(MONGODB_URI, maxPoolSize=4, appname=NAME)
mongo = greenpool.get_pool(client)
lines = greenpool.get_pool(Line, max_size=4)
board = redis.Redis.from_url(REDIS_URL)


def connection_id():
    return mongo.current().admin.command("hello")["connectionId"]


def hold(text, parties):
    """Keep both connections until `parties` tasks have theirs."""
    first, line = connection_id(), lines.current()
    board.incr(f"arrived:{text.partition('-')[0]}")
    while int(board.get(f"arrived:{text.partition('-')[0]}")) < parties:
        time.sleep(0.01)
    return {
        "mongo": [first, connection_id()],
        "line": [line.socket.getsockname()[1], lines.current().socket.getsockname()[1]],
        "echo": line.echo(text),
        "pid": os.getpid(),
    }


class OwnCall(Task):
    """The shape that Flask's manual gives: it never reaches `Task.__call__`."""

    def __call__(self, *args, **kwargs):
        return self.run(*args, **kwargs)


app = Celery("tasks", broker=REDIS_URL, backend=REDIS_URL)
app.conf.update(worker_pool=os.environ.get("POOL_SETTING", "prefork"), worker_lost_wait=1)
if "START_METHOD" in os.environ:
    app.conf.worker_pool_start_method = os.environ["START_METHOD"]
app.task(name="plain")(hold)
install(app)
app.task(name="custom", base=OwnCall)(hold)
shared_task(name="shared")(hold)


def leave_a_reply_unread():
    connection_id()
    lines.current().ask("stale")


@app.task(name="fail")
def fail():
    leave_a_reply_unread()
    raise KeyError("on purpose")


@app.task(name="retry", bind=True)
def retry(self):
    if self.request.retries:
        # Not as its result: the first run can store RETRY after this one has stored SUCCESS.
        return board.set("retried", lines.current().echo("second"))
    leave_a_reply_unread()
    raise self.retry(countdown=0)


@app.task(name="stall", bind=True)
def stall(self, swallow=False):
    try:
        leave_a_reply_unread()
        board.set(f"stalled:{self.request.id}", 1)
        mongo.current().admin.command("sleep", secs=60, lock="none")
    except SoftTimeLimitExceeded:
        if not swallow:
            raise
    return "swallowed"


@app.task(name="inner")
def inner():
    return connection_id()


@app.task(name="outer")
def outer():
    mine = connection_id()
    seen = inner.apply().get(disable_sync_subtasks=False)
    return {"ids": [mine, seen, connection_id()], "leases": mongo.stats().leases}


@app.task(name="finish_when_told")
def finish_when_told():
    first = connection_id()
    board.set("running", 1)
    while not board.get("finish"):
        time.sleep(0.01)
    return first == connection_id()


def record_connections(**_):
    """After greenpool's own receiver: what a process still has open as it ends."""
    board.rpush("open at exit", mongo.stats().open + lines.stats().open)


@signals.task_prerun.connect
def watch_the_exit(**_):
    signals.worker_shutdown.connect(record_connections)
    signals.worker_process_shutdown.connect(record_connections)


@signals.worker_shutdown.connect
def last_write(**_):
    client[NAME].farewells.insert_one({})
