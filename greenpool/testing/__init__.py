"""The contract that every driver keeps, as tests that its author can inherit."""

from greenpool.testing.contract import DriverContract

__all__ = ["DriverContract"]
