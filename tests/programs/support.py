"""Clients for the programs that these tests start."""

import contextlib
import http.client
import json
import threading
import time

import redis
from celery import Celery

from tests.mongo.support import server_connections
from tools.servers import wait_until

MONITORS = 2  # PyMongo's connections to each server beside the pool's: one watches it, and one times round trips


class Broker:
    """Sends tasks by name, and reads their results straight from Redis."""

    def __init__(self, server):
        self.url = server.url
        self.app = Celery(broker=server.url, set_as_current=False)
        self.board = redis.Redis.from_url(server.url)

    def send(self, task, *args, **options):
        return self.app.send_task(task, args, **options).id

    def outcome(self, task_id):
        def read():
            return json.loads(self.board.get(f"celery-task-meta-{task_id}") or '{"status": "PENDING"}')

        wait_until(lambda: read()["status"] not in ("PENDING", "RETRY"), f"task {task_id}")
        return read()

    def result(self, task_id):
        outcome = self.outcome(task_id)
        assert outcome["status"] == "SUCCESS", outcome
        return outcome["result"]

    def run(self, task, *args, **options):
        return self.result(self.send(task, *args, **options))

    def inspect(self, worker):
        (reply,) = self.app.control.broadcast("greenpool", destination=[worker.name], reply=True, timeout=20)
        return reply[worker.name]

    def close(self):
        self.app.close()
        self.board.close()


class Browser(http.client.HTTPConnection):
    """One keep-alive connection."""

    def __init__(self, server):
        super().__init__(server.address, timeout=20)

    def fetch(self, path, method="GET", body=None):
        self.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
        response = self.getresponse()
        response.body = response.read()
        return response

    def json(self, path, method="GET", body=None):
        response = self.fetch(path, method, body)
        assert response.status < 300, response.body
        return json.loads(response.body)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def fetch_json(server, *request):
    with Browser(server) as browser:
        return browser.json(*request)


@contextlib.contextmanager
def counting_connections(admin, appname):
    """A list that fills with the server's own counts of this application's connections."""
    counts, done = [], threading.Event()

    def count():
        while not done.is_set():
            counts.append(server_connections(admin, appname))
            time.sleep(0.02)

    counter = threading.Thread(target=count)
    counter.start()
    try:
        yield counts
    finally:
        done.set()
        counter.join()
    counts.append(server_connections(admin, appname))
