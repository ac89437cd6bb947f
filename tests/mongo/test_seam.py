"""The contract with PyMongo's private names."""

import ast
import re

from greenpool.drivers.mongo import seam
from tests.support import ROOT, run_program

SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "greenpool").rglob("*.py")}
DRIVER = [
    tree for path, tree in SOURCES.items() if "mongo" in path.relative_to(ROOT).parts and path.parent.name != "direct"
]


def names_in(trees, stored):
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store) == stored:
            yield getattr(node, "attr", None) or node.id
        elif stored and isinstance(node, ast.FunctionDef | ast.ClassDef | ast.arg):
            yield getattr(node, "name", None) or node.arg


def test_this_pymongo_has_every_name():
    assert list(seam.missing()) == []


def test_the_list_has_every_private_name_that_the_driver_reads():
    listed = set(re.findall(r"\w+", (ROOT / "greenpool/drivers/mongo/seam.py").read_text()))
    ours = set(names_in(SOURCES.values(), stored=True))
    read = {name for name in names_in(DRIVER, stored=False) if re.fullmatch(r"_[a-zA-Z]\w*", name)}
    assert read - ours - listed == set()


def test_a_name_that_has_moved_gives_a_clear_error():
    run_program(
        """
        import pymongo.synchronous.topology, pytest, greenpool
        del pymongo.synchronous.topology.Topology._update_servers
        with pytest.raises(ImportError, match="does not support PyMongo .*Topology._update_servers"):
            greenpool.MongoClient
        """
    )
