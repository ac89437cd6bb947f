"""The private parts of PyMongo that this driver stands on.

They are looked for at import, so that a release in which one has moved gives a clear error and not a
wrong result. The contract test keeps the list complete.
"""

import importlib.util
from collections.abc import Iterator
from typing import Any

import pymongo

NAMES = {
    "pymongo._csot": "DEADLINE TIMEOUT remaining",
    "pymongo.client_options": "_parse_credentials _parse_ssl_options ClientOptions._options "
    "ClientOptions._ClientOptions__auto_encryption_opts",
    "pymongo.common": "VALIDATORS URI_OPTIONS_VALIDATOR_MAP _UUID_REPRESENTATIONS",
    "pymongo.errors": "_wtimeout_error",
    "pymongo.helpers_shared": "_NOT_PRIMARY_CODES",
    "pymongo.logger": "_CONNECTION_LOGGER _SERVER_SELECTION_LOGGER _ConnectionStatusMessage _debug_log "
    "_verbose_connection_error_reason",
    "pymongo.monitoring": "_EventListeners",
    "pymongo.periodic_executor": "PeriodicExecutor._thread",
    "pymongo.pool_options": "PoolOptions._credentials PoolOptions._event_listeners PoolOptions._ssl_context "
    "PoolOptions._PoolOptions__credentials PoolOptions._PoolOptions__event_listeners "
    "PoolOptions._PoolOptions__server_api PoolOptions._PoolOptions__ssl_context",
    "pymongo.read_preferences": "_MONGOS_MODES _ServerMode",
    "pymongo.socket_checker": "_HAVE_POLL",
    "pymongo.synchronous.client_session": "ClientSession._apply_to ClientSession._end_session "
    "ClientSession._finish_transaction_with_retry ClientSession._start_retryable_write "
    "ClientSession._server_session ClientSession._implicit",
    "pymongo.synchronous.encryption": "_Encrypter",
    "pymongo.synchronous.mongo_client": "MongoClient._cleanup_cursor_lock MongoClient._cleanup_cursor_no_lock "
    "MongoClient._close_cursor_now MongoClient._close_cursor_soon MongoClient._duplicate "
    "MongoClient._encrypter MongoClient._end_sessions MongoClient._get_topology MongoClient._init_background "
    "MongoClient._init_kwargs MongoClient._kill_cursors_queue MongoClient._process_kill_cursors "
    "MongoClient._resolve_srv MongoClient._return_server_session MongoClient._start_session "
    "MongoClient._topology MongoClient._topology_settings MongoClient._options "
    "MongoClient._default_database_name",
    "pymongo.synchronous.monitor": "Monitor._executor Monitor._rtt_monitor",
    "pymongo.synchronous.pool": "Connection._cluster_time Pool._raise_if_not_ready Pool.checkin Pool.checkout "
    "Pool.connect Pool._max_connecting_cond",
    "pymongo.synchronous.server": "Server._description Server._monitor Server._pool",
    "pymongo.synchronous.settings": "TopologySettings._pool_class TopologySettings._pool_options "
    "TopologySettings._topology_id",
    "pymongo.synchronous.topology": "Topology._closed Topology._condition Topology._description "
    "Topology._ensure_opened Topology._lock Topology._max_cluster_time Topology._opened "
    "Topology._receive_cluster_time_no_lock Topology._request_check_all Topology._servers "
    "Topology._session_pool Topology._settings Topology._srv_monitor Topology._update_servers "
    "_ErrorContext",
    "pymongo.uri_parser_shared": "_validate_uri split_hosts split_options",
}
OPTIONAL = "_SESSION _ssl_session_cache"  # not in every release, and read only where they are


def _find(name: str, *modules: str) -> Any:
    """A name that lives in different modules in different releases."""
    for module in filter(importlib.util.find_spec, modules):
        if found := getattr(importlib.import_module(module), name, None):
            return found
    _absent.append(name)


_absent: list[str] = []
_SESSIONS = ("pymongo.client_session_shared", "pymongo.synchronous.client_session")
_POOLS = ("pymongo.pool_shared", "pymongo.synchronous.pool")
EmptyServerSession = _find("_EmptyServerSession", *_SESSIONS)
ServerSessionPool = _find("_ServerSessionPool", *_SESSIONS)
PoolClosedError = _find("_PoolClosedError", *_POOLS)
PoolState = _find("PoolState", *_POOLS)
PoolGeneration = _find("_PoolGeneration", *_POOLS)


def _has(owner: object, name: str) -> bool:
    """Whether a module or class has `name`, or a class gives it to its instances."""
    if hasattr(owner, name):
        return True
    makers = (vars(base).get("__init__") for base in getattr(owner, "__mro__", ()))
    return any(name in maker.__code__.co_names for maker in makers if maker and hasattr(maker, "__code__"))


def missing() -> Iterator[str]:
    yield from _absent
    for module_name, names in NAMES.items():
        try:
            module = importlib.import_module(module_name)
        except ImportError:
            yield module_name
            continue
        for dotted in names.split():
            class_name, _, name = dotted.rpartition(".")
            if not _has(getattr(module, class_name, None) if class_name else module, name):
                yield f"{module_name}.{dotted}"


def verify() -> None:
    if moved := list(missing()):
        raise ImportError(
            f"greenpool does not support PyMongo {pymongo.version}, which lacks {', '.join(moved)}. "
            "Upgrade greenpool, or install a PyMongo from 4.15 to 4.20."
        )
