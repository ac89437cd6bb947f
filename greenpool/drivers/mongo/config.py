"""What keys that differ only in their suffix share: parsed options, the TLS context and idle sessions."""

from __future__ import annotations

import copy
import os
import sys
import weakref
from collections.abc import Mapping
from itertools import chain
from ssl import SSLContext
from typing import Any, cast

from pymongo import monitoring
from pymongo.auth_shared import MongoCredential
from pymongo.client_options import _parse_credentials, _parse_ssl_options
from pymongo.driver_info import DriverInfo
from pymongo.errors import ConfigurationError
from pymongo.synchronous.collection import Collection
from pymongo.synchronous.database import Database
from pymongo.synchronous.mongo_client import MongoClient
from pymongo.synchronous.settings import TopologySettings

from greenpool.drivers.credentials import Login
from greenpool.drivers.mongo import patching, seam
from greenpool.drivers.mongo.options import Target, settings_as_keywords
from greenpool.multiplex import compare_by_identity, fingerprint
from greenpool.runtime import after_fork, monotonic, records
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


def surroundings() -> tuple[object, ...]:
    """What PyMongo reads when a client is made, apart from its arguments. A config keeps those listeners alive."""
    return os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"), *map(id, chain(*monitoring._LISTENERS))


class Template(seam.Client):
    """PyMongo's own client, stopped after it has read its options. It has no topology."""

    def _init_background(self, old_pid: int | None = None) -> None:
        pass


class SharedConfig:
    def __init__(self, target: Target, settings: Settings, shared: bool) -> None:
        self.target = target
        self.made_at = monotonic()
        self.keywords = cast(dict[str, Any], target.keywords | settings_as_keywords(settings))
        if "auto_encryption_opts" in self.keywords and settings.max_size == UNLIMITED:
            # With no limit PyMongo would fetch keys through the caller's own pool, which may be under a cap.
            self.keywords["maxpoolsize"] = sys.maxsize
        self._appended: list[DriverInfo] = []
        self._resolved = False
        self._parsed: tuple[Login, MongoCredential | None] | None = None
        patching.check_tls(self.keywords, target.is_srv)
        self._adopt(self._make_template())
        self.sessions = seam.ServerSessionPool()
        self.cluster_time: Mapping[str, Any] | None = None
        listeners = self.keywords.get("event_listeners") or []
        given = [each for each in listeners if isinstance(each, _MONITOR_LISTENERS)]
        self._monitor_listeners = monitoring._EventListeners(given)  # it adds those that are registered
        self._registered = list(chain(*monitoring._LISTENERS))
        self.has_monitor_listeners = any(isinstance(each, _MONITOR_LISTENERS) for each in given + self._registered)
        self.has_pool_listeners = bool((every := self.pool_options._event_listeners) and every.enabled_for_cmap)
        watched = {option: value for option, value in target.values.items() if option not in _PER_KEY}
        seeds = target.url.rpartition("/")[0]
        self.monitoring = fingerprint(
            (seeds, watched, settings.connect_timeout, given, surroundings(), None if shared else os.urandom(16))
        )
        records(_Configs).every.add(self)

    def _make_template(self) -> Template:
        keywords = dict(self.keywords)
        # Given this option, the constructor would make further clients and start them.
        keywords.pop("auto_encryption_opts", None)
        if self.target.credentials:
            keywords |= {"username": "-", "password": "-"}  # each connection gets its own
        return Template(self.target.url, connect=False, **keywords)

    def _adopt(self, template: Template) -> None:
        seam.replace(template.options, auto_encryption_opts=self.keywords.get("auto_encryption_opts"))
        for driver_info in self._appended:
            template.append_metadata(driver_info)
        self.template, self.pool_options = template, template.options.pool_options
        self.client_id = template._topology_settings._topology_id

    @property
    def logs_in(self) -> bool:
        return self.pool_options._credentials is not None

    def credentials_for(self, login: Login) -> MongoCredential | None:
        """While the login stays the same so does this object, in which PyMongo keeps its derived keys."""
        parsed, template = self._parsed, self.template
        if parsed is None or parsed[0] != login:
            credentials = _parse_credentials(*login, template._default_database_name, template.options._options)
            parsed = self._parsed = (login, credentials)
        return parsed[1]

    def receive_cluster_time(self, cluster_time: Mapping[str, Any] | None) -> None:
        """Not shared between users: a cluster time that a privileged one received unsigned is refused from others."""
        if cluster_time:
            known = self.cluster_time
            if not known or cluster_time["clusterTime"] > known["clusterTime"]:
                self.cluster_time = cluster_time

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

    def read_tls_files(self) -> SSLContext | None:
        """Make a new TLS context for new connections, and return it."""
        context, _ = _parse_ssl_options(self.template.options._options, True)
        seam.replace(self.pool_options, ssl_context=context)
        return cast(SSLContext | None, context)

    def monitor_settings(self) -> TopologySettings:
        """The topology's settings, with nothing in them that belongs to one key."""
        settings = copy.copy(self.template._topology_settings)
        settings._pool_options = seam.replaced(
            settings.pool_options, credentials=None, event_listeners=self._monitor_listeners
        )
        return settings


class _Configs:
    def __init__(self) -> None:
        self.every: weakref.WeakSet[SharedConfig] = weakref.WeakSet()
        self.by_digest: weakref.WeakValueDictionary[str, SharedConfig] = weakref.WeakValueDictionary()


def config_for(target: Target, settings: Settings, digest: str | None) -> SharedConfig:
    if digest is None:
        return SharedConfig(target, settings, shared=False)
    by_digest = records(_Configs).by_digest
    return by_digest.get(digest) or by_digest.setdefault(digest, SharedConfig(target, settings, shared=True))


def _forget_parents_sessions() -> None:
    for config in records(_Configs).every:
        config.sessions.reset()


after_fork(_forget_parents_sessions)
