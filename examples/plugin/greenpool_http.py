"""Teaches greenpool `http://`: each lease is a keep-alive `http.client.HTTPConnection`."""

import select
from http.client import HTTPConnection
from urllib.parse import urlsplit

from zope.interface import implementer

from greenpool.interfaces import IDriver, IScheme, Recipe
from greenpool.settings import Settings, seconds


class Connection(HTTPConnection):
    """Knows whether the reply to its last request has been read to the end."""

    _asked = False
    _reply = None

    def putrequest(self, *args, **kwargs):
        self._asked, self._reply = True, None
        super().putrequest(*args, **kwargs)

    def getresponse(self):
        self._reply = super().getresponse()
        return self._reply

    def is_at_rest(self):
        return not self._asked or (self._reply is not None and self._reply.isclosed() and not self._reply.length)


@implementer(IDriver)
class HttpDriver:
    def __init__(self, host, port, timeout):
        self.host, self.port, self.timeout = host, port, timeout

    def connect(self):
        connection = Connection(self.host, self.port, timeout=self.timeout)
        connection.connect()
        return connection

    def check(self, client):
        # An idle socket has something to read only when the server has closed it.
        return not select.select([client.sock], [], [], 0)[0]

    def reset(self, client, interrupted):
        return not interrupted and client.sock is not None and client.is_at_rest()

    def close(self, client):
        client.close()


@implementer(IScheme)
class HttpScheme:
    def parse(self, url, options, settings):
        if unknown := set(options) - {"timeout"}:
            raise TypeError(f"unknown option {min(unknown)!r}")
        parts = urlsplit(url)
        if not parts.hostname or parts.username or parts.path.strip("/") or parts.query:
            raise ValueError("the URL must be http://host or http://host:port")
        target = (parts.hostname, parts.port or 80, seconds("timeout", options.get("timeout", 30), zero=False))
        return Recipe(
            label=f"http://{parts.netloc.lower()}",
            identity=("http", target),
            settings=Settings().updated(settings),
            make_driver=lambda digest: HttpDriver(*target),
        )
