"""`/COLLECTION` answers with one of its documents, and any other path with nothing."""

import itertools
import json

from benchmarks.apps.contender import IS_OURS, client

COUNT = 1000
numbers = itertools.cycle(range(COUNT))
collections = {f"/{name}": client.bench[name] for name in ("small", "large")}


def app(environ, start_response):
    path = environ["PATH_INFO"]
    if path in collections:
        number = next(numbers)
        document = collections[path].find_one({"_id": number})
        assert document["_id"] == number
        body = json.dumps(document).encode()
    else:
        body = b""
    start_response("200 OK", [("Content-Type", "application/json"), ("Content-Length", str(len(body)))])
    return [body]


if IS_OURS:
    from greenpool.adapters.wsgi import Middleware

    app = Middleware(app)
