"""The private parts of PyMongo that batches stand on, and the names of its classes as they are used here."""

from typing import Any

import bson.codec_options
import pymongo
from pymongo.synchronous import collection

from greenpool.drivers import seams
from greenpool.drivers.mongo.uses import NEWEST, OLDEST

Collection = collection.Collection[Any]
CodecOptions = bson.codec_options.CodecOptions[Any]

_ABOUT_THE_COMMAND = "request_id, connection_id, server_connection_id, op_id, service_id"
USES = {
    "pymongo._csot": "DEADLINE TIMEOUT remaining",
    "pymongo.read_preferences": "_ServerMode",
    "pymongo.helpers_shared": "_check_write_command_response(result)",
    "pymongo.monitoring": f"""
        _EventListeners.enabled_for_commands
        _EventListeners.publish_command_start(command, database_name, {_ABOUT_THE_COMMAND})
        _EventListeners.publish_command_success(
            duration, reply, command_name, {_ABOUT_THE_COMMAND}, speculative_hello, database_name)
        _EventListeners.publish_command_failure(duration, failure, command_name, {_ABOUT_THE_COMMAND}, database_name)
    """,
    "pymongo.synchronous.mongo_client": """
        MongoClient._event_listeners MongoClient._get_topology
        MongoClient._retryable_write(retryable, func, session, operation, ...)
    """,
    "pymongo.synchronous.pool": "Connection.command(dbname, spec, ...)",
}

seams.require("PyMongo", pymongo.version, OLDEST, NEWEST, USES)
