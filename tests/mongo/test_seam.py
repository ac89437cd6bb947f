"""The contract with PyMongo's private names."""

import ast
import importlib
import inspect
import re

import pytest

from greenpool.drivers.mongo import uses
from tests.support import ROOT, run_program

FILES = sorted((ROOT / "greenpool/drivers/mongo").glob("*.py"))
NODES = [node for path in FILES for node in ast.walk(ast.parse(path.read_text()))]
TABLE = " ".join(uses.USES.values())
LISTED = set(re.findall(r"\w+", re.sub(r"\(.*?\)", "", TABLE)))
# These are used only where a release has them.
OPTIONAL = {"_get_bound_session"}
INTERNAL = re.compile(r"Connection|Pool|Server|Topology(Settings)?|Monitor\w*|PeriodicExecutor|_[A-Z]\w+")


def internal_members():
    for names, entries in uses.USES.items():
        for module in map(importlib.import_module, filter(importlib.util.find_spec, names.split("|"))):
            for name in filter(INTERNAL.fullmatch, set(re.findall(r"(\w+)\.\w", entries))):
                for base in getattr(getattr(module, name, None), "__mro__", ()):
                    if base.__module__.startswith("pymongo"):
                        yield from vars(base)
                        yield from re.findall(r"self\.(\w+)(?::.*)? = ", inspect.getsource(base))


def our_classes():
    for path in FILES:
        module = importlib.import_module(f"greenpool.drivers.mongo.{path.stem}")
        yield from (
            each for _, each in inspect.getmembers(module, inspect.isclass) if inspect.getmodule(each) is module
        )


def test_the_table_has_every_member_of_an_internal_class_that_the_driver_touches():
    touched = {node.attr for node in NODES if isinstance(node, ast.Attribute) and not node.attr.startswith("__")}
    ours_too = {"_client_id", "_name", "_pid", "append", "client", "get", "listeners", "pop", "session"}
    assert touched.intersection(internal_members()) - LISTED - ours_too == set()


def test_the_table_has_every_private_name_that_the_driver_reads_from_another_object():
    foreign = [node for node in NODES if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"]
    read = {node.attr for node in foreign if re.fullmatch(r"_[a-zA-Z]\w*", node.attr)}
    not_pymongos = {"_bind", "_delete", "_greenpool_closings", "_greenpool_pid", "_leave"}
    assert read - LISTED - OPTIONAL == not_pymongos


def test_the_table_has_every_private_import():
    imports = [node for node in NODES if isinstance(node, ast.ImportFrom) and node.module.startswith("pymongo.")]
    assert {each.name for node in imports for each in node.names if each.name.startswith("_")} <= LISTED


def test_the_table_has_the_signature_of_every_override_that_is_not_public():
    overrides = {
        name
        for ours in our_classes()
        for name, value in vars(ours).items()
        for base in ours.__mro__
        if inspect.isfunction(value) and base.__module__.startswith("pymongo.") and name in vars(base)
        if not name.startswith("__") and (name.startswith("_") or INTERNAL.fullmatch(base.__name__))
    }
    assert "_update_servers" in overrides
    assert overrides - set(re.findall(r"(\w+)\(", TABLE)) <= OPTIONAL


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("[delattr(c, 'close_conn') for c in pool.Connection.__mro__ if 'close_conn' in vars(c)]", "close_conn"),
        ("pool.Pool.checkout = lambda self, handler, more: None", "Pool.checkout"),
        ("pymongo.version = '4.12.1'", "4.12.1. Install"),
        ("pymongo.version = '4.21.0'", "4.21.0. Install"),
    ],
)
def test_a_release_that_has_changed_gives_a_clear_error(change, named):
    run_program(
        f"""
        import pymongo, greenpool
        from pymongo.synchronous import pool
        {change}
        try:
            greenpool.MongoClient
        except ImportError as error:
            assert "does not support PyMongo" in str(error) and {named!r} in str(error), error
        else:
            raise AssertionError("it was accepted")
        """
    )
