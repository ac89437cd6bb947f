"""The contract that every driver keeps, as tests that its author can inherit, and a network that fails."""

from greenpool.testing.contract import DriverContract
from greenpool.testing.relay import Relay

__all__ = ["DriverContract", "Relay"]
