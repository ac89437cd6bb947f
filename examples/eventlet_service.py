"""PORT=8000 python examples/eventlet_service.py"""

import eventlet

eventlet.monkey_patch()

import json
import os
import signal
import sys

import eventlet.wsgi

import greenpool
from greenpool.adapters.wsgi import Middleware

pool = greenpool.get_pool(os.environ["MONGODB_URI"], max_size=5, appname="tickets")


def issue_ticket(environ, start_response):
    counters = pool.current().tickets.counters
    counter = counters.find_one_and_update({"_id": "last"}, {"$inc": {"n": 1}}, upsert=True, return_document=True)
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps({"ticket": counter["n"]}).encode()]


listener = eventlet.listen(("127.0.0.1", int(os.environ["PORT"])))
server = eventlet.spawn(eventlet.wsgi.server, listener, Middleware(issue_ticket), log=sys.stdout)

# The handler only takes note: eventlet runs it inside the hub or any green thread, where nothing may block.
signals = []
signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
while not signals and not server.dead:
    eventlet.sleep(0.2)

eventlet.kill(server, SystemExit)  # it stops accepting, and finishes the requests under way
server.wait()
greenpool.close_all()
