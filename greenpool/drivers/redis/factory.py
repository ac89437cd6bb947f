"""Makes connections as redis-py's pool would, with its client-side cache, maintenance notices and Sentinel."""

from __future__ import annotations

import codecs
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.connection import AbstractConnection
from redis.credentials import CredentialProvider, UsernamePasswordCredentialProvider
from redis.retry import Retry
from redis.utils import HIREDIS_AVAILABLE

from greenpool.drivers.credentials import Credentials, Login
from greenpool.drivers.redis.connection import Tracked, tracked
from greenpool.drivers.redis.options import Target
from greenpool.multiplex import DeferredConnectError, FatalConnectError

# A class of the user's own may change what is sent, so its commands must go through it.
_SHAREABLE = (
    *(redis.Connection, redis.SSLConnection, redis.UnixDomainSocketConnection),
    *(redis.SentinelManagedConnection, redis.SentinelManagedSSLConnection),
)


class ConnectionFactory(redis.ConnectionPool):
    """A redis-py pool that lends nothing. redis-py's handlers reach the open connections through it."""

    def __init__(self, target: Target, *arguments: object, **keywords: Any) -> None:
        self.kind = target.kind
        self.credentials = Credentials(keywords.pop("credentials")) if "credentials" in keywords else None
        if self.credentials is not None:
            keywords["credential_provider"] = _Provider(self.credentials)
        pipelining = keywords.pop("pipelining")
        self.is_patient = "socket_timeout" not in keywords
        self.dispatcher = keywords.get("event_dispatcher")
        super().__init__(*arguments, connection_class=tracked(target.kind), max_connections=sys.maxsize, **keywords)  # type: ignore[arg-type,misc]
        self.sample = self.make_own()  # it checks the values and packs commands, and is never connected
        # Some releases of redis-py ignore the encoding when hiredis packs.
        encoding = codecs.lookup(self.sample.encoder.encoding).name, self.sample.encoder.encoding_errors
        packs_alike = "command_packer" not in keywords and (not HIREDIS_AVAILABLE or encoding == ("utf-8", "strict"))
        is_usual = target.kind in _SHAREABLE and self.cache is None and packs_alike
        self.pipelining = bool(pipelining) and is_usual

    def make_own(self) -> AbstractConnection:
        """A connection that nobody counts."""
        return self.kind(**self.connection_kwargs)

    def connect(self, timeout: float) -> Tracked:
        self._checkpid()
        try:
            if self.credentials is None:
                return self._open(timeout, None)
            return self.credentials.connect(lambda login: self._open(timeout, login), _is_refusal)[0]
        except redis.AuthenticationError as error:
            raise (DeferredConnectError if self.credentials else FatalConnectError)("authentication failed") from error
        except redis.ConnectionError as error:
            if "max number of clients reached" in str(error):
                raise DeferredConnectError("the server takes no more clients") from error
            raise

    def _open(self, timeout: float, login: Login | None) -> Tracked:
        front = self.make_connection()
        connection = tracked_of(front)
        assert connection is not None
        connection.front, connection.on_demotion, connection.is_patient = front, self.renew, self.is_patient  # type: ignore[assignment]
        provider = connection.credential_provider
        if login is not None:
            connection.credential_provider = UsernamePasswordCredentialProvider(*login)
        connection.open(timeout)
        connection.credential_provider = provider
        self.opened[connection] = None
        return connection

    def retire(self, connection: Tracked) -> None:
        connection.retired = True
        self.opened.pop(connection, None)
        connection.hang_up()

    def renew(self) -> None:
        """Lend none of the open connections again."""
        for connection in list(self.opened):
            connection.stale = True

    # What redis-py calls.

    def reset(self) -> None:
        super().reset()
        self.opened: dict[Tracked, None] = {}

    def disconnect(self, inuse_connections: bool = True) -> None:
        """The Sentinels name a new primary."""
        self.renew()

    def re_auth_callback(self, token: object) -> None:
        """A new connection asks the provider, and so gets this token."""
        self.renew()

    def set_retry(self, retry: Retry) -> None:
        self.connection_kwargs["retry"] = retry
        for connection in [self.sample, *self.opened]:
            connection.retry = retry

    def _get_free_connections(self) -> list[AbstractConnection]:
        return [each.front for each in list(self.opened) if each.checkout is None]

    def _get_in_use_connections(self) -> list[AbstractConnection]:
        return [each.front for each in list(self.opened) if each.checkout is not None]


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, redis.AuthenticationError)


class _Provider(CredentialProvider):
    """For the connections that redis-py opens by itself, such as a subscriber's second one."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    def get_credentials(self) -> tuple[str, str]:
        try:
            return self._credentials.fetch()
        except DeferredConnectError as error:
            raise redis.ConnectionError(str(error)) from error.__cause__


class _Sentinels:
    """Asks the Sentinels on connections that last for one question, so that none lies open outside the cap."""

    def __init__(self, keywords: dict[str, Any], tls: bool) -> None:
        self._addresses: list[tuple[str, int]] = list(keywords.pop("sentinels"))
        self._rules = {
            name: keywords.pop(name) for name in ("min_other_sentinels", "force_master_ip") if name in keywords
        }
        login = {name: keywords.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        inherited = {name: value for name, value in keywords.items() if name.startswith(("socket_", "ssl_"))}
        inherited["ssl"] = tls
        self._options = {"retry": Retry(NoBackoff(), 0), **login} | keywords.pop("sentinel_kwargs", inherited)
        if password := self._options.pop("password"):
            # Before 8, redis-py quotes a Sentinel's options in its error, and a provider's text shows nothing.
            username = self._options.pop("username")
            self._options["credential_provider"] = UsernamePasswordCredentialProvider(username, password)

    @contextlib.contextmanager
    def _session(self) -> Iterator[redis.Sentinel]:
        manager = redis.Sentinel(list(self._addresses), sentinel_kwargs=dict(self._options), **self._rules)
        try:
            yield manager
        finally:
            # redis-py has moved the one that answered to the front.
            pools = [each.connection_pool for each in manager.sentinels]
            self._addresses = [(each.connection_kwargs["host"], each.connection_kwargs["port"]) for each in pools]
            for pool in pools:
                pool.disconnect()

    def discover_master(self, service: str) -> object:
        with self._session() as manager:
            return manager.discover_master(service)

    def discover_slaves(self, service: str) -> object:
        with self._session() as manager:
            return manager.discover_slaves(service)


class _SentinelFactory(ConnectionFactory, redis.SentinelConnectionPool):
    pass


def make_factory(target: Target) -> ConnectionFactory:
    keywords = dict(target.keywords)
    if "sentinels" not in keywords:
        return ConnectionFactory(target, **keywords)
    sentinels = _Sentinels(keywords, tls=issubclass(target.kind, redis.SSLConnection))
    return _SentinelFactory(target, keywords.pop("service_name"), sentinels, **keywords)


def tracked_of(front: object) -> Tracked | None:
    """The pooled connection behind what a caller holds, if there is one."""
    connection = getattr(front, "_conn", front)
    return connection if isinstance(connection, Tracked) else None
