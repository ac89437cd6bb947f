"""A web process's use of the result backend, with a new greenlet for each request. It prints its figures."""

from gevent import monkey

monkey.patch_all()

import json
import sys
import time

import gevent

from benchmarks.apps.tasks import app, copy


def cpu(request, count: int, at_once: int) -> float:
    started = time.process_time()
    for _ in range(count // at_once):
        gevent.joinall([gevent.spawn(request) for _ in range(at_once)], raise_error=True)
    return (time.process_time() - started) / count * 1e6


def check_out() -> None:
    pool = app.backend.client.connection_pool
    pool.release(pool.get_connection())


def main(count: int) -> None:
    cpu(check_out, 1, 1)
    figures = {
        "checkout": cpu(check_out, count, 1),
        "state": cpu(lambda: app.AsyncResult("unknown").state, count, 1),
        "get": cpu(lambda: copy.delay().get(timeout=60), count, count),
    }
    figures["sockets"] = sum(each["name"] == "caller" for each in app.backend.client.client_list())
    print(json.dumps(figures))


app.conf.redis_client_name = "caller"
main(int(sys.argv[1]))
