"""What a driver's author writes, and the steps that the tests share."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any, Unpack
from unittest import SkipTest

from greenpool import Pool, configure
from greenpool.frameworks import max_connections
from greenpool.settings import SettingsKeywords
from greenpool.testing.relay import Relay
from greenpool.testing.tasks import PATIENCE, expect, hold_together, until_stats

AnyPool = Pool[Any]  # of the driver's own clients


class Harness:
    storm_seconds = 0.4
    """The least that each storm lasts."""
    checks_idle_connections = True
    """Whether a connection that has idled must answer before it is lent."""
    _relay: Relay | None = None
    _relaying = False

    def make_pool(self, **settings: Unpack[SettingsKeywords]) -> AnyPool:
        """A new pool with these settings."""
        raise NotImplementedError

    def echo(self, client: Any, text: str, delay: float) -> str:
        """Send `text` to the server, and return what it sends back `delay` seconds later."""
        raise NotImplementedError

    def identify(self, client: Any) -> Hashable:
        """Ask the server which of its connections this is."""
        raise NotImplementedError

    def drop(self, identities: Sequence[Any]) -> None:
        """Have the server close these connections, and return once it has."""
        raise NotImplementedError

    def route(self, port: int) -> int:
        """The port that `make_pool` should connect to, for a server on this `port` of 127.0.0.1.

        The tests of network faults put a relay there. They are skipped if `make_pool` does not ask.
        """
        if not self._relaying:
            return port
        self._relay = self._relay or Relay(port)
        return self._relay.port

    def setup_method(self) -> None:
        self._cleanup = contextlib.ExitStack()

    def teardown_method(self) -> None:
        self._cleanup.close()

    def _open(self, **settings: Unpack[SettingsKeywords]) -> AnyPool:
        pool = self.make_pool(**settings)
        self._cleanup.callback(pool.close, 1)
        return pool

    def _open_relayed(self, **settings: Unpack[SettingsKeywords]) -> tuple[AnyPool, Relay]:
        self._relaying = True
        pool = self._open(**settings)
        self._identity(pool)
        if self._relay is None:
            raise SkipTest("make_pool does not use route()")
        return pool, self._cleanup.enter_context(self._relay)

    def _cap(self, connections: int) -> None:
        self._cleanup.callback(configure, max_connections=str(max_connections()))
        configure(max_connections=connections)

    def _identity(self, pool: AnyPool) -> Hashable:
        with pool.lease(timeout=PATIENCE) as client:
            return self.identify(client)

    def _ask(self, pool: AnyPool, text: str = "hello", delay: float = 0) -> None:
        with pool.lease(timeout=PATIENCE) as client:
            expect(self.echo(client, text, delay), text, "the reply")

    def _expect_whole(self, pool: AnyPool, size: int) -> None:
        until_stats(pool, in_use=0, leases=0, waiting=0)
        expect(hold_together(pool, size, lambda client: self.echo(client, "whole", 0)), ["whole"] * size, "replies")
