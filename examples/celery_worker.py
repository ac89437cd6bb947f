"""celery --app examples.celery_worker worker --pool gevent --concurrency 200"""

import os

from celery import Celery

from greenpool import MongoClient
from greenpool.adapters.celery import install

app = Celery("shop", broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
install(app)

client = MongoClient(os.environ["MONGODB_URI"], maxPoolSize=20, appname="shop-worker")


@app.task(name="place_order", acks_late=True)
def place_order(number, item):
    # An upsert, because a task that is acknowledged late can run twice.
    client.shop.orders.replace_one({"_id": number}, {"item": item}, upsert=True)
    return number
