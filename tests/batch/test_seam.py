"""The contract with PyMongo's private names."""

import ast
import re

from greenpool.drivers.mongo.batch import seam
from tests.support import ROOT, run_program


def test_the_table_has_every_private_name_of_pymongos_that_batches_use():
    paths = (ROOT / "greenpool/drivers/mongo/batch").glob("*.py")
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {node.name for node in nodes if isinstance(node, ast.alias)}
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    private = {name for name in used - ours if re.fullmatch(r"_[a-zA-Z]\w*", name)}
    assert private - set(re.findall(r"\w+", repr(seam.USES))) == {"_driver", "_greenpool_pool"}


def test_an_override_whose_signature_has_changed_gives_a_clear_error():
    run_program(
        """
        import pymongo.monitoring, pytest, greenpool
        pymongo.monitoring._EventListeners.publish_command_start = lambda self, event: None
        with pytest.raises(ImportError, match="does not support PyMongo .*publish_command_start"):
            greenpool.MongoClient
        """
    )
