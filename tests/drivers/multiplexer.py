"""A multiplexing driver as a third party would write it, on greenpool's public modules alone."""

from zope.interface import implementer

from greenpool.errors import ErrorTypes
from greenpool.interfaces import IMultiplexer, Recipe
from greenpool.multiplex import ConnectionHooks, SharedLocalPool, find_pool
from greenpool.settings import Settings
from tests.drivers.support import LineClient


class SharedClient:
    def __init__(self, pool):
        self._greenpool_pool = pool

    def ask(self, *commands):
        checkout, broken = self._greenpool_pool.borrow(), True
        try:
            reply, broken = checkout.client.ask(*commands), False
            return reply
        finally:
            checkout.finish(broken)


@implementer(IMultiplexer)
class Multiplexer:
    errors = ErrorTypes()

    def __init__(self, port):
        self.hooks = ConnectionHooks(
            lambda: LineClient(port), lambda line, _: line.close(), check=lambda line: line.ask("PING") == "+PONG"
        )

    def make_client(self, pool):
        return SharedClient(pool)

    def make_local(self, core, hub):
        return SharedLocalPool(core, hub, self.hooks)

    def time_left(self):
        return None

    def before_close(self, pool, timeout):
        pass

    def before_clear(self, pool):
        pass


def _read(kind, port, options, settings):
    return Recipe(f"lines:{port}", (kind, port), Settings().updated(settings), lambda _: kind(port))


def get_pool(port, kind=Multiplexer, suffix=None, persistent=True, **settings):
    return find_pool(_read, (kind, port), suffix, persistent, settings)
