"""An unsupported redis-py is refused at import, and the driver keeps to greenpool's public modules."""

import re

import pytest
import redis

from greenpool.drivers.redis import seam
from tests.support import ROOT


@pytest.mark.parametrize("version", ["5.1.1", "9.0.0"])
def test_a_release_outside_the_range_is_refused(monkeypatch, version):
    monkeypatch.setattr(redis, "__version__", version)
    with pytest.raises(ImportError, match=f"does not support redis-py {version}"):
        seam.check()


@pytest.mark.parametrize(
    "owner, member",
    [(redis.Redis, "_execute_command"), (redis.ConnectionPool, "_checkpid"), (redis.client.Pipeline, "execute")],
)
def test_a_missing_member_is_named(monkeypatch, owner, member):
    monkeypatch.delattr(owner, member)
    with pytest.raises(ImportError, match=f"lacks .*{member}"):
        seam.check()


def test_the_driver_imports_five_of_greenpools_modules():
    source = "".join(each.read_text() for each in (ROOT / "greenpool" / "drivers" / "redis").glob("*.py"))
    imported = set(re.findall(r"^from greenpool\.(\w+)", source, re.MULTILINE))
    assert imported == {"drivers", "errors", "interfaces", "multiplex", "runtime", "settings"}
