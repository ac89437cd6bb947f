"""Queries each server once on import, before uWSGI forks, and then has each server echo a request's token."""

import json
import os

import greenpool
from greenpool.adapters.wsgi import Middleware

if os.environ["CONTENDER"] == "plain":
    from pymongo import MongoClient
    from redis import Redis

    mongo, redis, postgres = MongoClient(os.environ["MONGODB_URI"]), Redis.from_url(os.environ["REDIS_URL"]), None
else:
    mongo, redis = greenpool.MongoClient(os.environ["MONGODB_URI"]), greenpool.get_pool(os.environ["REDIS_URL"]).client
    postgres = greenpool.get_pool(os.environ["POSTGRES_URL"])


def echo(token):
    replies = [next(mongo.db.aggregate([{"$documents": [{"token": token}]}]))["token"], redis.echo(token).decode()]
    if postgres is not None:  # psycopg_pool is not safe over a fork, so this has no twin
        with postgres.lease() as connection:
            replies.append(connection.execute("SELECT %s::text", [token]).fetchone()[0])
    return replies


echo("on import")


def app(environ, start_response):
    body = json.dumps({"pid": os.getpid(), "replies": echo(environ["QUERY_STRING"])}).encode()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


if postgres is not None:
    app = Middleware(app)
