import collections
import io
import sys
from wsgiref.util import FileWrapper, setup_testing_defaults
from wsgiref.validate import validator

import pytest

import greenpool
from greenpool import Pool, PoolFull, PoolTimeout
from greenpool.adapters.wsgi import Middleware
from greenpool.runtime import current_state
from tests.support import Holding, Interruption, until_stats

TEXT = [("Content-Type", "text/plain")]

pytestmark = pytest.mark.filterwarnings("error::wsgiref.validate.WSGIWarning")


class Server:
    """Calls an application as a server does, and keeps what it was given."""

    def __init__(self):
        self.starts, self.written = [], []

    def start_response(self, status, headers, exc_info=None):
        self.starts.append((status, dict(headers)))
        return self.written.append

    def call(self, app):
        environ = {"QUERY_STRING": "", "wsgi.file_wrapper": FileWrapper}
        setup_testing_defaults(environ)
        return app(environ, self.start_response)

    def serve(self, app):
        body = self.call(app)
        try:
            self.written.extend(body)
        finally:
            if hasattr(body, "close"):
                body.close()
        return b"".join(self.written)


@pytest.fixture
def server():
    yield Server()
    assert len(current_state().scopes) == 0


@pytest.fixture
def pool(factory):
    return Pool(factory, max_size=1, acquire_timeout=10)


@pytest.fixture(params=[None, 3], ids=["plain", "retry_after"])
def wrap(request):
    return lambda app: Middleware(app, retry_after=request.param)


def answering(pool, body, status="200 OK"):
    def app(environ, start_response):
        pool.current()
        start_response(status, list(TEXT))
        return body() if callable(body) else body

    return app


def assert_returned(pool, kept):
    until_stats(pool, in_use=0, idle=int(kept), closed=int(not kept))


@pytest.mark.parametrize("style", ["list", "empty", "generator", "write"])
def test_it_passes_the_validator_on_both_sides(server, pool, wrap, style):
    def generator(environ, start_response):
        pool.current()
        start_response("200 OK", list(TEXT))
        yield from (b"", b"a", b"b")

    def write(environ, start_response):
        pool.current()
        start_response("200 OK", list(TEXT))(b"a")
        return [b"b"]

    apps = {"list": answering(pool, [b"a", b"b"]), "empty": answering(pool, []), "generator": generator, "write": write}
    assert server.serve(validator(wrap(validator(apps[style])))) == (b"" if style == "empty" else b"ab")
    assert server.starts == [("200 OK", dict(TEXT))]
    assert_returned(pool, kept=True)


@pytest.mark.parametrize("body", [[b"a"], (b"a",)])
def test_a_finished_body_goes_to_the_server_as_it_is(server, pool, wrap, body):
    assert server.call(wrap(answering(pool, body))) is body
    assert_returned(pool, kept=True)


def test_the_lease_lasts_through_the_body_and_its_close(server, pool, wrap):
    seen = []

    class Body:
        def __iter__(self):
            for _ in range(2):
                seen.append(pool.stats().in_use)
                yield b"a"

        def close(self):
            seen.append(pool.stats().in_use)

    assert server.serve(wrap(answering(pool, Body))) == b"aa"
    assert seen == [1, 1, 1]
    assert_returned(pool, kept=True)


def test_a_second_close_leaves_the_next_request_alone(server, pool, wrap):
    app = wrap(answering(pool, lambda: iter([b"a"])))
    first = server.call(app)
    first.close()
    second = server.call(app)
    first.close()
    assert pool.stats().in_use == 1
    second.close()


def test_a_stream_that_is_cut_short_discards_its_connection(server, pool, wrap):
    body = server.call(wrap(answering(pool, lambda: iter([b"a", b"b"]))))
    assert next(iter(body)) == b"a"
    body.close()
    assert_returned(pool, kept=False)


@pytest.mark.parametrize("kind", [KeyError, Interruption])
@pytest.mark.parametrize("where", ["call", "first chunk", "later chunk", "close"])
def test_an_exception_reaches_the_server_and_discards_the_connection(server, pool, wrap, where, kind):
    error, closes = kind(), []

    def reach(place):
        if place == where:
            raise error
        return b"a"

    class Body:
        def __init__(self):
            reach("call")

        def __iter__(self):
            return map(reach, ["first chunk", "later chunk"])

        def close(self):
            closes.append(self)
            reach("close")

    with pytest.raises(kind) as raised:
        server.serve(wrap(answering(pool, Body)))
    assert raised.value is error
    assert len(closes) == (where != "call")
    assert_returned(pool, kept=False)


@pytest.mark.parametrize(("status", "kept"), [("404 Not Found", True), ("500 Oops", False), ("504 Too Slow", False)])
def test_an_error_page_counts_as_the_exception_that_it_hides(server, pool, wrap, status, kept):
    server.serve(wrap(answering(pool, [b"sorry"], status)))
    assert server.starts == [(status, dict(TEXT))]
    assert_returned(pool, kept)


def test_a_file_on_disk_keeps_the_servers_wrapper(server, pool, wrap):
    with open(__file__, "rb") as file:
        body = FileWrapper(file)
        assert server.call(wrap(answering(pool, body))) is body
    assert_returned(pool, kept=True)


def test_a_file_that_is_not_on_disk_is_read_under_the_lease(server, pool, wrap):
    class FromDatabase(io.BytesIO):
        def read(self, size):
            assert pool.stats().in_use == 1
            return super().read(size)

    assert server.serve(wrap(answering(pool, FileWrapper(FromDatabase(b"blob"))))) == b"blob"
    assert_returned(pool, kept=True)


def test_a_body_with_a_length_keeps_it_and_its_lease(server, pool, wrap):
    body = server.call(wrap(answering(pool, collections.deque([b"a", b"b"]))))
    assert (len(body), list(body), list(body), pool.stats().in_use) == (2, [b"a", b"b"], [b"a", b"b"], 1)
    body.close()
    assert_returned(pool, kept=True)


def test_a_stream_has_no_length(server, pool, wrap):
    body = server.call(wrap(answering(pool, iter([b"a"]))))
    assert not hasattr(body, "__len__")
    body.close()


def test_a_body_that_was_measured_and_then_cut_short_discards_its_connection(server, pool, wrap):
    body = server.call(wrap(answering(pool, collections.deque([b"a", b"b"]))))
    sending = iter(body)
    assert (next(sending), sum(map(len, body))) == (b"a", 2)
    body.close()
    assert_returned(pool, kept=False)


def test_a_request_inside_a_scope_leaves_its_lease_alone(server, pool, wrap):
    with greenpool.scope():
        mine = pool.current()
        server.serve(wrap(answering(pool, [b"a"], "500 Oops")))
        assert pool.stats().in_use == 1
        assert pool.current() is mine


def test_an_app_can_replace_its_headers(server, wrap):
    def app(environ, start_response):
        start_response("200 OK", list(TEXT))
        try:
            raise KeyError
        except KeyError:
            start_response("500 Oops", list(TEXT), sys.exc_info())
        return [b"sorry"]

    server.serve(wrap(app))
    assert server.starts[-1][0] == "500 Oops"


@pytest.fixture(params=[{"acquire_timeout": 0.01}, {"max_waiting": 0}], ids=["timeout", "full"])
def exhausted(request, factory):
    pool = Pool(factory, max_size=1, min_size=1, **request.param)
    pool.wait_ready(20)
    holder = Holding(pool)
    yield pool
    holder.finish()


@pytest.mark.parametrize("lazily", [False, True])
def test_an_exhausted_pool_gives_one_503(server, exhausted, caplog, lazily):
    def chunks():
        exhausted.current()
        yield b"never"

    def app(environ, start_response):
        start_response("200 OK", [*TEXT, ("Content-Length", "5")])
        return chunks() if lazily else list(chunks())

    body = server.serve(validator(Middleware(app, retry_after="1.5")))
    headers = {"Content-Type": "text/plain", "Content-Length": str(len(body)), "Retry-After": "2"}
    assert server.starts == [("503 Service Unavailable", headers)]
    assert exhausted.name in caplog.text
    assert exhausted.name.encode() not in body


@pytest.mark.parametrize(("own", "sent"), [("500 Oops", "503 Service Unavailable"), ("200 OK", "200 OK")])
def test_a_frameworks_500_for_an_exhausted_pool_becomes_503(server, exhausted, own, sent):
    def app(environ, start_response):
        with pytest.raises((PoolTimeout, PoolFull)):
            exhausted.current()
        start_response(own, list(TEXT))
        return [b"its own page"]

    assert server.serve(Middleware(app, retry_after=3)) == b"its own page"
    assert server.starts == [(sent, dict(TEXT) | ({} if own == sent else {"Retry-After": "3"}))]


def test_without_the_option_the_error_reaches_the_server(server, exhausted):
    with pytest.raises((PoolTimeout, PoolFull)):
        server.serve(Middleware(answering(exhausted, [])))
    assert server.starts == []


@pytest.mark.parametrize("by_write", [False, True])
def test_a_response_that_has_begun_is_not_replaced(server, exhausted, by_write):
    def app(environ, start_response):
        write = start_response("200 OK", list(TEXT))
        if by_write:
            write(b"a")
        else:
            yield b"a"
        exhausted.current()

    with pytest.raises((PoolTimeout, PoolFull)):
        server.serve(Middleware(app, retry_after=3))
    assert (server.starts, server.written) == ([("200 OK", dict(TEXT))], [b"a"])


@pytest.mark.parametrize("value", [-1, "soon", float("inf"), True])
def test_a_bad_retry_after_is_named(value):
    with pytest.raises((TypeError, ValueError), match="retry_after"):
        Middleware(print, retry_after=value)


def test_the_app_must_be_callable():
    with pytest.raises(TypeError, match="WSGI application, not str"):
        Middleware("site:app")
