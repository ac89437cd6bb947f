"""Runs PyMongo's own tests on its client and on ours. None of its files is kept in this repository."""
