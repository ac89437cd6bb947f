"""gunicorn --worker-class gevent examples.flask_pymongo_app:app"""

import os

import greenpool

greenpool.patch_pymongo()

from flask import Flask, request
from flask_pymongo import PyMongo

from greenpool.adapters.wsgi import Middleware

app = Flask(__name__)
app.wsgi_app = Middleware(app.wsgi_app)
mongo = PyMongo(app, os.environ["MONGODB_URI"], maxPoolSize=5, appname="library")


@app.post("/books")
def add_book():
    return {"id": str(mongo.cx.library.books.insert_one(request.json).inserted_id)}, 201


@app.get("/books/<ObjectId:book_id>")
def show_book(book_id):
    return mongo.cx.library.books.find_one_or_404({"_id": book_id})


@app.get("/pool")
def show_pool():
    return {"open": greenpool.get_pool(mongo.cx).stats().open}
