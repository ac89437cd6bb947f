"""`/COLLECTION` answers with one of its documents, `/order` makes three calls, and any other path does nothing."""

import itertools
import json

from benchmarks.apps.contender import IS_OURS, client

COUNT = 1000
numbers = itertools.cycle(range(COUNT))
collections = {f"/{name}": client.bench[name] for name in ("small", "large")}
stock, orders = client.bench.stock, client.bench.orders


def app(environ, start_response):
    path = environ["PATH_INFO"]
    if path in collections:
        number = next(numbers)
        document = collections[path].find_one({"_id": number})
        assert document["_id"] == number
        body = json.dumps(document).encode()
    elif path == "/order":
        number = next(numbers)
        product = collections["/small"].find_one({"_id": number})
        assert stock.update_one({"_id": number}, {"$inc": {"sold": 1}}).matched_count
        order = orders.insert_one({"product": number, "price": product["price"]})
        body = json.dumps({"order": str(order.inserted_id)}).encode()
    else:
        body = b""
    start_response("200 OK", [("Content-Type", "application/json"), ("Content-Length", str(len(body)))])
    return [body]


if IS_OURS:
    from greenpool.adapters.wsgi import Middleware

    app = Middleware(app)
