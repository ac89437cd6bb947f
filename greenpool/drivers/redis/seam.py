"""The members of redis-py that the driver uses or overrides and that its manual does not promise."""

import redis

from greenpool.drivers import seams

try:
    from redis.observability.providers import get_observability_instance
except ImportError:  # it came with redis-py 7.2

    def keeps_metrics() -> bool:
        return False

else:

    def keeps_metrics() -> bool:
        """Whether redis-py's own OpenTelemetry metrics are on."""
        return get_observability_instance().is_enabled()


OLDEST, NEWEST = "5.2", "8"

USES = {
    "redis.client": """
        Redis._execute_command(...) Redis._send_command_parse_response(conn, command_name, ...)
        Redis.parse_response(connection, command_name, ...) Redis.auto_close_connection_pool
        Pipeline.execute Pipeline._execute_pipeline Pipeline._execute_transaction PubSub.execute_command Monitor
    """,
    "redis.connection": """
        URL_QUERY_ARGUMENT_PARSERS parse_url(url) AbstractConnection._connect() AbstractConnection._sock
        AbstractConnection._parser AbstractConnection.set_parser(parser_class) AbstractConnection.pid
        AbstractConnection.check_health() AbstractConnection.send_packed_command(command, check_health)
        AbstractConnection.pack_commands(commands) AbstractConnection.read_response(disable_decoding, ...)
        AbstractConnection.encoder AbstractConnection.retry CacheProxyConnection._conn
        ConnectionPool._checkpid() ConnectionPool.cache ConnectionPool.make_connection() ConnectionPool.reset()
    """,
    "redis._parsers": "BaseParser.parse_error(response) Encoder _HiredisParser",
    "redis.sentinel": "Sentinel.sentinels SentinelManagedConnection.connection_pool",
}
# Maintenance notifications came with 7.0.
USES_FROM_7 = {
    "redis.connection": """
        AbstractConnection._should_reconnect
        ConnectionPool._get_free_connections() ConnectionPool._get_in_use_connections()
    """
}


def check() -> None:
    seams.require("redis-py", redis.__version__, OLDEST, NEWEST, USES)
    if seams.release(redis.__version__) >= (7,):
        seams.require("redis-py", redis.__version__, OLDEST, NEWEST, USES_FROM_7)
