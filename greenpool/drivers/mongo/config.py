"""What keys that differ only in their suffix share: parsed options, the TLS context and idle sessions."""

from __future__ import annotations

import copy
import os
import sys
import weakref
from typing import Any

from pymongo import monitoring
from pymongo.client_options import _parse_ssl_options
from pymongo.driver_info import DriverInfo
from pymongo.errors import ConfigurationError
from pymongo.synchronous.collection import Collection
from pymongo.synchronous.database import Database
from pymongo.synchronous.mongo_client import MongoClient

from greenpool.drivers.mongo import patching, seam
from greenpool.drivers.mongo.credentials import RotatingCredentials
from greenpool.drivers.mongo.options import Target, settings_as_keywords
from greenpool.multiplex import compare_by_identity, fingerprint
from greenpool.runtime import after_fork
from greenpool.settings import UNLIMITED, Settings

# Their `==` ignores their credentials.
compare_by_identity(MongoClient, Database, Collection)

# Options that monitors never look at. Any other, those of later PyMongo releases too, sets deployments apart.
_PER_KEY = frozenset(
    {
        *("username", "password", "authsource", "authmechanism", "authmechanismproperties"),
        *("authoidcallowedhosts", "auto_encryption_opts", "compressors", "zlibcompressionlevel"),
        *("document_class", "type_registry", "tz_aware", "tzinfo", "uuidrepresentation"),
        *("datetime_conversion", "unicode_decode_error_handler", "event_listeners"),
        *("read_preference", "readpreference", "readpreferencetags", "maxstalenessseconds"),
        *("readconcernlevel", "w", "wtimeoutms", "journal", "fsync"),
        *("retryreads", "retrywrites", "timeoutms", "sockettimeoutms"),
    }
)
_MONITOR_LISTENERS = (monitoring.ServerListener, monitoring.TopologyListener, monitoring.ServerHeartbeatListener)


class Template(MongoClient[Any]):
    """PyMongo's own client, stopped after it has read its options. It has no topology."""

    def _init_background(self, old_pid: int | None = None) -> None:
        pass


class SharedConfig:
    def __init__(self, target: Target, settings: Settings, shared: bool) -> None:
        self.target = target
        self.keywords = target.keywords | settings_as_keywords(settings)
        if "auto_encryption_opts" in self.keywords and settings.max_size == UNLIMITED:
            # With no limit PyMongo would fetch keys through the caller's own pool, which may be under a cap.
            self.keywords["maxpoolsize"] = sys.maxsize
        self._appended: list[DriverInfo] = []
        self._resolved = False
        self.credentials = target.credentials and RotatingCredentials(target.credentials)
        patching.check_tls(self.keywords, target.is_srv)
        self._adopt(self._make_template())
        self.sessions = seam.ServerSessionPool()
        self.cluster_time: Any = None
        listeners = self.keywords.get("event_listeners", ())
        self._monitor_listeners = [each for each in listeners if isinstance(each, _MONITOR_LISTENERS)]
        watched = {option: value for option, value in target.values.items() if option not in _PER_KEY}
        seeds = target.url.rpartition("/")[0]
        self.monitoring = fingerprint(
            (seeds, watched, settings.connect_timeout, self._monitor_listeners, None if shared else os.urandom(16))
        )
        _every.add(self)

    def _make_template(self) -> Template:
        keywords = dict(self.keywords)
        # Given this option, the constructor would make further clients and start them.
        keywords.pop("auto_encryption_opts", None)
        if self.credentials:
            keywords |= {"username": "-", "password": "-"}
        return Template(self.target.url, connect=False, **keywords)

    def _adopt(self, template: Template) -> None:
        options: Any = template.options
        options._ClientOptions__auto_encryption_opts = self.keywords.get("auto_encryption_opts")
        if self.credentials:
            self.credentials.apply(template)
        for driver_info in self._appended:
            template.append_metadata(driver_info)
        self.template, self.pool_options = template, options.pool_options

    def append_metadata(self, driver_info: DriverInfo) -> None:
        if driver_info not in self._appended:
            self.template.append_metadata(driver_info)
            self._appended.append(driver_info)

    def resolve(self) -> None:
        """Look up the SRV and TXT records. This blocks."""
        template = self._make_template()
        try:
            template._resolve_srv()
        except ConfigurationError:
            if not self._resolved:
                raise
            return  # a key that wakes while DNS is down has the hosts that it knew
        self._adopt(template)
        self._resolved = True

    def read_tls_files(self) -> Any:
        """Make a new TLS context for new connections, and return it."""
        context, _ = _parse_ssl_options(self.template.options._options, True)
        set_tls_context(self.pool_options, context)
        return context

    def monitor_settings(self) -> Any:
        """The topology's settings, with nothing in them that belongs to one key."""
        settings: Any = copy.copy(self.template._topology_settings)
        options = settings._pool_options = copy.copy(settings._pool_options)
        options._PoolOptions__credentials = None
        options._PoolOptions__event_listeners = monitoring._EventListeners(self._monitor_listeners)
        return settings


def set_tls_context(pool_options: Any, context: Any) -> None:
    pool_options._PoolOptions__ssl_context = context


_every: weakref.WeakSet[SharedConfig] = weakref.WeakSet()
_by_digest: weakref.WeakValueDictionary[str, SharedConfig] = weakref.WeakValueDictionary()


def config_for(target: Target, settings: Settings, digest: str | None) -> SharedConfig:
    if digest is None:
        return SharedConfig(target, settings, shared=False)
    return _by_digest.get(digest) or _by_digest.setdefault(digest, SharedConfig(target, settings, shared=True))


def _forget_parents_sessions() -> None:
    for config in _every:
        config.sessions.reset()


after_fork(_forget_parents_sessions)
