"""The middleware on real servers, with pools that are made and used when the site is imported."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.mongo.support import server_connections
from tests.programs.support import Browser, fetch_json
from tools.servers import wait_until
from tools.workers import GreenServer, Gunicorn

SITE = "tests.programs.apps.site:app"
PATCH_FIRST = ("--config", "python:tests.programs.apps.patch_first")
KEEP_ALIVE = ("--keep-alive", "60")
SERVERS = {
    "gunicorn": (Gunicorn, SITE, *KEEP_ALIVE),
    "gunicorn --preload": (Gunicorn, SITE, "--preload", *KEEP_ALIVE),
    "gunicorn with threads": (Gunicorn, SITE, "--worker-class=gthread", "--threads=8", *KEEP_ALIVE),
    "gevent.pywsgi": (GreenServer, "gevent", SITE),
    "eventlet.wsgi": (GreenServer, "eventlet", SITE),
}


@pytest.fixture(scope="module")
def database(admin):
    # More than the sockets between server and reader can buffer.
    admin.site.rows.insert_many({"padding": "x" * 200_000} for _ in range(200))
    return admin.site


@pytest.fixture(scope="module", params=SERVERS)
def server(request, mongo, database):
    kind, *arguments = SERVERS[request.param]
    with kind(*arguments, env={"MONGODB_URI": mongo.url, "NAME": database.name}) as started:
        yield started


def until_site(server, **expected):
    wait_until(lambda: expected.items() <= fetch_json(server, "/stats").items(), f"the pool to have {expected}", 20)


def test_pools_at_module_level_serve_many_requests_at_once(server):
    with ThreadPoolExecutor(20) as threads:
        replies = list(threads.map(lambda _: fetch_json(server, "/id"), range(100)))
    assert all(reply["same"] and reply["ids"][0] == reply["ids"][1] for reply in replies)
    assert len({reply["ids"][0] for reply in replies}) <= 2
    until_site(server, in_use=0, leases=0)


def test_idle_keep_alive_clients_hold_nothing(server):
    with contextlib.ExitStack() as stack:
        browsers = [stack.enter_context(Browser(server)) for _ in range(11)]
        for browser in browsers:
            browser.json("/id")
        assert all(browser.sock is not None for browser in browsers)
        until_site(server, in_use=0, leases=0, timeouts=0)


def test_a_lease_lasts_through_a_stream_and_returns_when_the_reader_leaves(server):
    with Browser(server) as browser:
        browser.request("GET", "/stream")
        with browser.getresponse() as response:
            assert {response.readline()[:8] for _ in range(20)} == {b"True 1 x"}
            assert fetch_json(server, "/stats")["leases"] == 1
    until_site(server, in_use=0, leases=0)
    assert fetch_json(server, "/id")["same"]


def test_head_returns_the_lease_of_a_stream_that_is_never_read(server):
    with Browser(server) as browser:
        assert browser.fetch("/stream", "HEAD").status == 200
        until_site(server, in_use=0, leases=0)


def test_a_file_is_sent_whole_and_with_sendfile_where_the_server_has_it(server):
    with Browser(server) as browser:
        assert browser.fetch("/file").body == (Path(__file__).parent / "apps" / "site.py").read_bytes()
        until_site(server, leases=0, sendfile=[True] if isinstance(server, Gunicorn) else [])


@pytest.mark.parametrize("path", ["/scarce", "/lazy"])
def test_an_exhausted_pool_is_answered_with_503(server, database, name, path):
    with ThreadPoolExecutor() as threads, Browser(server) as browser:
        holder = threads.submit(fetch_json, server, f"/until/{name}")
        try:
            until_site(server, scarce=1)
            response = browser.fetch(path)
        finally:
            database.signals.insert_one({"_id": name})
        assert (response.status, response.headers["Retry-After"]) == (503, "7")
        assert response.headers.get_all("Content-Length") == [str(len(response.body))]
        assert holder.result() == {"kept": True}
        until_site(server, scarce=0)
        assert browser.fetch(path).status == 200


@pytest.mark.parametrize("options", [(), ("--preload",), ("--preload", *PATCH_FIRST)], ids=" ".join)
def test_gunicorn_reloads_and_stops_within_its_grace_time(env, admin, name, options):
    def finish_a_request_across(number, word):
        request = threads.submit(fetch_json, server, f"/until/{word}")
        until_site(server, scarce=1)
        server.send(number)
        wait_until(lambda: f"Handling signal: {word}" in server.log, "the signal to arrive")
        admin[name].signals.insert_one({"_id": word})
        assert request.result() == {"kept": True}

    with Gunicorn(SITE, "--graceful-timeout=20", *options, env=env) as server, ThreadPoolExecutor() as threads:
        old = fetch_json(server, "/id")["pid"]
        finish_a_request_across(signal.SIGHUP, "hup")
        wait_until(lambda: f"Worker exiting (pid: {old})" in server.log, "the old worker to end", 20)
        assert fetch_json(server, "/id")["pid"] != old
        finish_a_request_across(signal.SIGTERM, "term")
        assert server.wait(20) == 0
        assert not {"[WARNING]", "[ERROR]", "[CRITICAL]"} & set(server.log.split()), server.log
        # gevent warns as each worker starts if ssl was imported before it, whatever imported it.
        notices = ("MonkeyPatchWarning", "monkey.patch_all()") if options == ("--preload",) else ()
        assert [line for line in server.stderr.splitlines() if not any(each in line for each in notices)] == []
    wait_until(lambda: server_connections(admin, name) == 0, "the server to see every connection closed")
