"""gunicorn --worker-class gevent examples.flask_app:app"""

import os

from flask import Flask, abort, request

import greenpool
from greenpool.adapters.wsgi import Middleware

app = Flask(__name__)
app.wsgi_app = Middleware(app.wsgi_app, retry_after=1)

client = greenpool.MongoClient(os.environ["MONGODB_URI"], maxPoolSize=20)
pool = greenpool.get_pool(client)


@app.put("/notes/<name>")
def write(name):
    client.notebook.notes.replace_one({"_id": name}, {"text": request.json["text"]}, upsert=True)
    return "", 204


@app.get("/notes/<name>")
def read(name):
    return client.notebook.notes.find_one({"_id": name}) or abort(404)


@app.get("/notes")
def export():
    # This request keeps one connection until the stream ends or the reader leaves.
    notes = pool.current().notebook.notes.find().sort("_id")
    return (f"{note['text']}\n" for note in notes), {"Content-Type": "text/plain"}
