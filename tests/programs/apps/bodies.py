"""Each kind of response body, at /plain/KIND, and through the middleware at /scoped/KIND and /shedding/KIND."""

import collections
import io
from wsgiref.util import FileWrapper

import greenpool
from greenpool.adapters.wsgi import Middleware

TEXT = b"first line\nsecond line\n"
pool = greenpool.Pool(object, max_size=1)


class Remote:
    """A file that can only be read, and only while its request has its lease."""

    def __init__(self):
        self.text = io.BytesIO(TEXT)
        self.needs_lease = pool.stats().in_use

    def read(self, size=-1):
        assert pool.stats().in_use == self.needs_lease
        return self.text.read(size)

    def close(self):
        pass


class SeekableRemote(Remote):
    def seek(self, *where):
        return self.text.seek(*where)

    def tell(self):
        return self.text.tell()


class Chunks(list):
    pass


FILES = {
    "disk": lambda: open(__file__, "rb"),  # noqa: SIM115
    "memory": lambda: io.BytesIO(TEXT),
    "remote": Remote,
    "seekable": SeekableRemote,
    "partial": SeekableRemote,
}
BODIES = {
    "subclass": lambda: Chunks([TEXT]),
    "deque": lambda: collections.deque(TEXT.splitlines(keepends=True)),
    "empty": Chunks,
    "stream": lambda: iter([TEXT]),
}


def plain(environ, start_response):
    _, way, kind = environ["PATH_INFO"].split("/")
    if way != "plain":
        pool.current()
    start_response("200 OK", [("Content-Length", "5")] if kind == "partial" else [])
    if kind in FILES:
        return environ.get("wsgi.file_wrapper", FileWrapper)(FILES[kind](), 5)
    return BODIES[kind]()


WAYS = {"plain": plain, "scoped": Middleware(plain), "shedding": Middleware(plain, retry_after=1)}


def app(environ, start_response):
    way = environ["PATH_INFO"].split("/")[1]
    if way in WAYS:
        return WAYS[way](environ, start_response)
    start_response("200 OK", [])
    return [b"%d" % pool.stats().in_use]
