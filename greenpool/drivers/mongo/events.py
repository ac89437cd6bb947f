"""The pool events and debug logs that PyMongo's own pool would give."""

import logging

from pymongo.errors import WaitQueueTimeoutError
from pymongo.logger import _CONNECTION_LOGGER, _debug_log, _verbose_connection_error_reason
from pymongo.logger import _ConnectionStatusMessage as Message
from pymongo.monitoring import ConnectionCheckOutFailedReason as Failed
from pymongo.monitoring import ConnectionClosedReason, _EventListeners

from greenpool.drivers.mongo import seam
from greenpool.errors import PoolClosed
from greenpool.runtime import monotonic

is_logged = _CONNECTION_LOGGER.isEnabledFor


class Events:
    """For one key's pool to one server."""

    __slots__ = ("_address", "_client_id", "listeners")

    def __init__(self, address: seam.Address, listeners: _EventListeners | None, client_id: object) -> None:
        self._address = address
        self._client_id = client_id
        self.listeners = listeners if listeners is not None and listeners.enabled_for_cmap else None

    def _emit(self, event: str, args: tuple[object, ...], message: Message, **fields: object) -> None:
        if self.listeners is not None:
            getattr(self.listeners, f"publish_{event}")(self._address, *args)
        if is_logged(logging.DEBUG):
            host, port = self._address
            _debug_log(
                _CONNECTION_LOGGER,
                message=message,
                clientId=self._client_id,
                serverHost=host,
                serverPort=port,
                **fields,
            )

    def ready(self) -> None:
        self._emit("pool_ready", (), Message.POOL_READY)

    def cleared(self, service_id: object, interrupt: bool) -> None:
        self._emit("pool_cleared", (service_id, interrupt), Message.POOL_CLEARED, serviceId=service_id)

    def closed(self) -> None:
        self._emit("pool_closed", (), Message.POOL_CLOSED)

    def checkout_started(self) -> float:
        started = monotonic()
        self._emit("connection_check_out_started", (), Message.CHECKOUT_STARTED)
        return started

    def checked_out(self, number: int, started: float) -> None:
        took = monotonic() - started
        fields = {"driverConnectionId": number, "durationMS": took * 1000}
        self._emit("connection_checked_out", (number, took), Message.CHECKOUT_SUCCEEDED, **fields)

    def checkout_failed(self, error: BaseException, started: float) -> None:
        took = monotonic() - started
        if isinstance(error, WaitQueueTimeoutError):
            code, reason = Failed.TIMEOUT, "Wait queue timeout elapsed without a connection becoming available"
        elif isinstance(error, PoolClosed | seam.PoolClosedError):
            code, reason = Failed.POOL_CLOSED, "Connection pool was closed"
        else:
            code, reason = Failed.CONN_ERROR, "An error occurred while trying to establish a new connection"
        fields = {"reason": reason, "error": code, "durationMS": took * 1000}
        self._emit("connection_check_out_failed", (code, took), Message.CHECKOUT_FAILED, **fields)

    def checked_in(self, number: int) -> None:
        self._emit("connection_checked_in", (number,), Message.CHECKEDIN, driverConnectionId=number)

    def broke(self, number: int) -> None:
        code = ConnectionClosedReason.ERROR
        fields = {"driverConnectionId": number, "reason": _verbose_connection_error_reason(code), "error": code}
        self._emit("connection_closed", (number, code), Message.CONN_CLOSED, **fields)
