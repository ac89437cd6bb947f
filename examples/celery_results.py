"""celery --app examples.celery_results worker --pool gevent --concurrency 200"""

import os

from celery import Celery

import greenpool
from greenpool.adapters.celery import install

greenpool.patch_pymongo()

app = Celery("sums", broker=os.environ["REDIS_URL"], backend=os.environ["MONGODB_URI"])
app.conf.mongodb_backend_settings = {"database": "results", "options": {"maxPoolSize": 10, "appname": "results"}}
install(app)


@app.task(name="add")
def add(left, right):
    return left + right
