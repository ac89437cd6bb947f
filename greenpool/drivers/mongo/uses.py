"""All that this driver reads, calls or overrides beyond PyMongo's public API. A test keeps it whole."""

OLDEST, NEWEST = "4.13", "4.20"

SESSIONS = "pymongo.client_session_shared|pymongo.synchronous.client_session"
POOLS = "pymongo.pool_shared|pymongo.synchronous.pool"


def _of(owner: str, members: str) -> str:
    return "".join(f" {owner}.{member}" for member in members.replace(", ", ",").split())


USES = {
    "bson.codec_options": _of("TypeRegistry", "_TypeRegistry__type_codecs _fallback_encoder"),
    "pymongo._csot": "DEADLINE TIMEOUT remaining()",
    "pymongo.auth_oidc_shared": "HUMAN_CALLBACK_TIMEOUT_SECONDS MACHINE_CALLBACK_TIMEOUT_SECONDS",
    "pymongo.auth_shared": "MongoCredential",
    "pymongo.client_options": "_parse_credentials(username, password, database, options) "
    "_parse_ssl_options(options, is_sync)" + _of("ClientOptions", "_options _ClientOptions__auto_encryption_opts"),
    "pymongo.common": "URI_OPTIONS_VALIDATOR_MAP VALIDATORS _UUID_REPRESENTATIONS validate_boolean_or_string",
    "pymongo.errors": "_OperationCancelled _wtimeout_error",
    "pymongo.helpers_shared": "_NOT_PRIMARY_CODES",
    "pymongo.logger": "_CONNECTION_LOGGER _SERVER_SELECTION_LOGGER _ConnectionStatusMessage _debug_log "
    "_verbose_connection_error_reason",
    "pymongo.message": "_GetMore.name _Query.flags _Query.name",
    "pymongo.monitoring": "_LISTENERS"
    + _of(
        "_EventListeners",
        """enabled_for_cmap publish_connection_check_out_failed(address, reason, duration)
        publish_connection_check_out_started(address) publish_connection_checked_in(address, connection_id)
        publish_connection_checked_out(address, connection_id, duration)
        publish_connection_closed(address, connection_id, reason) publish_pool_closed(address)
        publish_pool_cleared(address, service_id, interrupt_connections) publish_pool_ready(address)""",
    ),
    "pymongo.network_layer": _of("NetworkingInterface", "get_conn recv_into(buffer)"),
    "pymongo.periodic_executor": _of(
        "PeriodicExecutor",
        "_event _interval _min_interval _skip_sleep _stopped _target _thread join(timeout) skip_sleep()",
    ),
    "pymongo.pool_options": _of(
        "PoolOptions",
        """_credentials _event_listeners _PoolOptions__credentials _PoolOptions__event_listeners
        _PoolOptions__server_api _PoolOptions__socket_timeout _PoolOptions__ssl_context""",
    ),
    "pymongo.read_preferences": "_MONGOS_MODES _ServerMode",
    "pymongo.server_selectors": "Selection readable_server_selector",
    "pymongo.socket_checker": "_HAVE_POLL",
    "pymongo.synchronous.client_session": _of(
        "ClientSession",
        """__init__(client, server_session, options, implicit) _client _server_session _end_session(lock)
        _apply_to(command, is_retryable, read_preference, conn) _finish_transaction_with_retry(command_name)
        _start_retryable_write()""",
    ),
    SESSIONS: "_EmptyServerSession"
    + _of("_ServerSession", "generation mark_dirty() session_id")
    + _of("_ServerSessionPool", "pop_all() reset() return_server_session(server_session)"),
    "pymongo.synchronous.command_cursor": "CommandCursor._post_batch_resume_token",
    "pymongo.synchronous.encryption": "_Encrypter(client, opts) _Encrypter.close()",
    "pymongo.synchronous.mongo_client": _of(
        "MongoClient",
        """_cleanup_cursor_lock(cursor_id, address, conn_mgr, session, ...) _default_database_name _duplicate(kwargs)
        _cleanup_cursor_no_lock(cursor_id, address, conn_mgr, session, ...) _encrypter _end_sessions(session_ids)
        _close_cursor_soon(cursor_id, address, conn_mgr) _get_topology() _init_background(old_pid) _options
        _kill_cursors_queue _process_kill_cursors() _resolve_srv() _retryable_read(func, ...) _topology
        _return_server_session(server_session) _run_operation(operation, ...) _start_session(implicit, kwargs)
        _topology_settings""",
    ),
    "pymongo.synchronous.monitor": "MonitorBase._executor MonitorBase.gc_safe_close() Monitor._rtt_monitor",
    "pymongo.synchronous.pool": _of(
        "Connection",
        """_cluster_time _raise_connection_failure(error) active authenticate(reauthenticate) cancel_context
        close_conn(reason) closed command(dbname, spec, ...) conn generation id is_writable opts pinned_cursor
        pinned_txn pool_ref service_id validate_session(client, session)""",
    )
    + _of(
        "Pool",
        """__init__(address, options, is_sdam, client_id) _max_connecting_cond active_contexts address checkin(conn)
        _raise_if_not_ready(checkout_started_time, emit_event) checkout(handler) close() connect(handler) conns gen
        lock operation_count opts ready() reset(service_id, interrupt_connections) size_cond state
        stale_generation(gen, service_id) update_is_writable(is_writable)""",
    ),
    POOLS: "_CancellationContext.cancel() _PoolClosedError"
    + _of("PoolState", "CLOSED PAUSED READY")
    + _of("_PoolGeneration", "_generation get_overall() inc(service_id) stale(gen, service_id)"),
    "pymongo.synchronous.server": _of("Server", "_description _monitor _pool description pool request_check()"),
    "pymongo.synchronous.settings": _of(
        "TopologySettings",
        "_monitor_class _pool_class _pool_options _topology_id load_balanced monitor_class pool_options",
    ),
    "pymongo.synchronous.topology": "_ErrorContext.error "
    "_ErrorContext(error, max_wire_version, sock_generation, completed_handshake, service_id)"
    + _of(
        "Topology",
        """__init__(topology_settings) _closed _condition _description _ensure_opened() _lock _opened
        _request_check_all() _servers _session_pool _settings _srv_monitor _update_servers() close()
        get_server_by_address(address) handle_error(address, err_ctx) max_cluster_time() open()
        receive_cluster_time(cluster_time) select_server(selector, operation, ...)
        select_server_by_address(address, operation, ...)
        select_servers(selector, operation, server_selection_timeout, address, operation_id, ...)""",
    ),
    "pymongo.uri_parser_shared": "_validate_uri(uri, default_port, ...) split_hosts(hosts, default_port) "
    "split_options(opts, validate, warn, normalize, ...)",
}
