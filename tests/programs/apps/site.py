"""A Flask site with pools at module level, whose views take `current()` and never release."""

import dataclasses
import os
import time

import gunicorn.http.wsgi
from flask import Flask, send_file

import greenpool
from greenpool.adapters.wsgi import Middleware

MONGODB_URI, NAME = os.environ["MONGODB_URI"], os.environ["NAME"]

pool = greenpool.get_pool(MONGODB_URI, max_size=2, appname=NAME)
client = greenpool.MongoClient(MONGODB_URI, maxPoolSize=2, appname=NAME)
scarce = greenpool.Pool(object, max_size=1, acquire_timeout=0.05)
client.admin.command("ping")  # as an app does that makes its indexes on import

app = Flask(__name__)
app.wsgi_app = Middleware(app.wsgi_app, retry_after=7)
sendfile_results = []


def note_sendfile(response, body, sendfile=gunicorn.http.wsgi.Response.sendfile):
    sendfile_results.append(sendfile(response, body))
    return sendfile_results[-1]


gunicorn.http.wsgi.Response.sendfile = note_sendfile


def connection_id():
    return pool.current().admin.command("hello")["connectionId"]


@app.get("/id")
def identify():
    return {"ids": [connection_id(), connection_id()], "same": greenpool.get_pool(client) is pool, "pid": os.getpid()}


@app.get("/stats")
def stats():
    return {**dataclasses.asdict(pool.stats()), "scarce": scarce.stats().in_use, "sendfile": sendfile_results}


@app.get("/stream")
def stream():
    first = connection_id()

    def rows():
        for row in pool.current()[NAME].rows.find(batch_size=1):
            yield f"{connection_id() == first} {pool.stats().leases} {row['padding']}\n"

    return rows()


@app.get("/file")
def file():
    connection_id()
    return send_file(__file__)


@app.get("/scarce")
def use_scarce():
    scarce.current()
    return {}


@app.get("/until/<signal>")
def until(signal):
    scarce.current()
    first = connection_id()
    while not client[NAME].signals.find_one({"_id": signal}):
        time.sleep(0.01)
    return {"kept": connection_id() == first}


@app.get("/lazy")
def lazy():
    def chunks():
        scarce.current()
        yield "ok"

    return chunks(), {"Content-Length": "2"}
