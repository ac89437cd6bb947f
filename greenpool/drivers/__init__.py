"""Drivers: one for each kind of server."""
