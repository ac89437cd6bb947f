"""Each server frames a response in the same way with and without the middleware."""

import pytest

from tests.programs.apps.bodies import BODIES, FILES
from tests.programs.support import Browser, fetch_json
from tools.servers import wait_until
from tools.workers import GreenServer, Gunicorn, Uwsgi, Waitress

APP = "tests.programs.apps.bodies:app"
SERVERS = {
    "waitress": (Waitress, APP),
    "uWSGI": (Uwsgi, "--module", APP),
    "gunicorn": (Gunicorn, APP),
    "gevent.pywsgi": (GreenServer, "gevent", APP),
    "eventlet.wsgi": (GreenServer, "eventlet", APP),
}


@pytest.fixture(scope="module", params=SERVERS)
def server(request):
    kind, *arguments = SERVERS[request.param]
    with kind(*arguments) as started:
        yield started


@pytest.mark.parametrize("kind", [*FILES, *BODIES])
def test_the_middleware_changes_neither_a_body_nor_its_framing(server, kind):
    def framing(way):
        with Browser(server) as browser:
            response = browser.fetch(f"/{way}/{kind}")
        wait_until(lambda: fetch_json(server, "/leases") == 0, "the lease to return", 20)
        return response.status, response.body, *map(response.getheader, ("Content-Length", "Transfer-Encoding"))

    expected = framing("plain")
    assert expected[0] == 200 and bool(expected[1]) == (kind != "empty")
    assert framing("scoped") == framing("shedding") == expected
    if isinstance(server, Waitress) and kind in ("disk", "memory", "seekable", "subclass"):
        assert expected[2:] == (str(len(expected[1])), None)
