"""redis-py's clients and ours, made alike, and a server that says what a test tells it to."""

import contextlib
import socket
import threading

import redis

from greenpool.drivers.redis import ConnectionPool, Redis


def over_our_pool(url, single_connection_client=False, **options):
    pool = ConnectionPool.from_url(url, **options)
    return redis.Redis(connection_pool=pool, single_connection_client=single_connection_client)


MAKERS = {"redis-py": redis.Redis.from_url, "ours": Redis.from_url, "redis-py over our pool": over_our_pool}
DROP = object()


def outcome_of(function, *args, **kwargs):
    """Its value, or its error in a form that can be compared."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error), str(error)


def _first_difference(ours, theirs):
    if type(ours) is type(theirs) is list and len(ours) == len(theirs):
        return next(_first_difference(*pair) for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1])
    return f"{ours!r:.500} where redis-py has {theirs!r:.500}"


def twins(scenario):
    """Run `scenario(from_url)` on each kind of client. Returns the outcome that they must share."""
    outcomes = {kind: scenario(from_url) for kind, from_url in MAKERS.items()}
    for kind, outcome in outcomes.items():
        assert outcome == outcomes["redis-py"], f"{kind}: {_first_difference(outcome, outcomes['redis-py'])}"
    return outcomes["redis-py"]


class ScriptedServer:
    """`answer(words)` gives the bytes of a reply, None for the usual one, or `DROP` to hang up."""

    def __init__(self, host, answer, port=0):
        self._listener = socket.create_server((host, port))
        self.address, self._answer, self._closing = self._listener.getsockname(), answer, False
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def _accept(self):
        while (peer := self._listener.accept()[0]) and not self._closing:
            threading.Thread(target=self._serve, args=(peer,), daemon=True).start()
        peer.close()

    def _serve(self, peer):
        with contextlib.suppress(OSError), peer, peer.makefile("rb") as lines:
            while header := lines.readline():
                words = [lines.read(int(lines.readline()[1:]) + 2)[:-2].decode() for _ in range(int(header[1:]))]
                usual = b"%1\r\n+proto\r\n:3\r\n" if words[0] == "HELLO" else b"+OK\r\n"
                if (reply := self._answer(words)) is DROP:
                    return
                peer.sendall(reply or usual)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closing = True
        socket.create_connection(self.address).close()
        self._acceptor.join()
        self._listener.close()
