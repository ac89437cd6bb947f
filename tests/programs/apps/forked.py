"""A worker whose parent process is using the client whenever it forks a child."""

import os
import threading

from celery import Celery

import greenpool
from greenpool.adapters.celery import install

MONGODB_URI, NAME = os.environ["MONGODB_URI"], os.environ["NAME"]

app = Celery("forked", broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
install(app)

client = greenpool.MongoClient(MONGODB_URI, appname=NAME)
writes = client[NAME].writes
key = greenpool.get_pool(client).key
parents_connection = client.admin.command("hello")["connectionId"]


def write_in_transactions():
    """One transaction stays open over every fork. Beside it, writes are always in flight."""
    with client.start_session() as session, session.start_transaction():
        client[NAME].outcome.insert_one({"_id": "opened before the forks"}, session=session)
        opened.set()
        count = 0
        while not client[NAME].orders.find_one({"_id": "stop"}):
            writes.insert_one({"number": count})
            count += 1
        client[NAME].outcome.insert_one({"_id": "count", "count": count}, session=session)


opened = threading.Event()
threading.Thread(target=write_in_transactions, daemon=True).start()
opened.wait()


@app.task(name="look")
def look():
    pool = greenpool.get_pool(client)
    at_first = pool.stats()
    return {
        "pid": os.getpid(),
        "at_first": [at_first.open, at_first.created, at_first.in_use, at_first.waiting],
        "same_client": greenpool.get_pool(MONGODB_URI, appname=NAME) is greenpool.get_pool(client),
        "same_key": greenpool.get_pool(MONGODB_URI, appname=NAME) is pool and pool.key == key,
        "own_connection": client.admin.command("hello")["connectionId"] != parents_connection,
        "sees_writes": writes.find_one() is not None,
    }
