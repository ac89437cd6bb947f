import traceback

import pytest
from pymongo.errors import ConfigurationError, InvalidURI, ServerSelectionTimeoutError

import greenpool
from greenpool import MongoClient, get_pool
from tools.servers import HOST, free_port

SECRET = "hunter2"
URL = f"mongodb://ann:{SECRET}@127.0.0.1:1/shop"


@pytest.mark.parametrize("make", [MongoClient, get_pool])
@pytest.mark.parametrize(
    ("url", "options", "kind", "named"),
    [
        (f"mongodb://ann:{SECRET}@/shop", {}, (InvalidURI, ConfigurationError), "bad URL"),
        (f"mongodb://ann:{SECRET}@127.0.0.1:port", {}, ValueError, "Port"),
        (f"mongodb://ann:{SECRET}/x@127.0.0.1:1", {}, InvalidURI, "escaped"),
        (f"mongodb://ann:x?{SECRET}@127.0.0.1:1", {}, InvalidURI, "escaped"),
        (f"mongodb://ann:{SECRET}@x@127.0.0.1:1", {}, InvalidURI, "escaped"),
        (f"mongodb://ann:{SECRET}", {}, ValueError, "Port"),
        (f"mongo://ann:{SECRET}@127.0.0.1:1", {}, (InvalidURI, ValueError), "scheme 'mongo'"),
        (f"{URL}?tsl=true", {}, ConfigurationError, "'tsl'"),
        (f"{URL}?tls=yes", {}, InvalidURI, "tls"),
        (f"{URL}?tls=true", {"ssl": False}, InvalidURI, "same option"),
        (f"{URL}?tls", {}, InvalidURI, "key=value"),
        (f"{URL}?w=1,tlsCertificateKeyFilePassword={SECRET}", {}, InvalidURI, "key=value"),
        (URL, {"maxPoolSiez": 5}, ConfigurationError, "did you mean 'maxpoolsize'"),
        (URL, {"max_size": -1}, ValueError, "max_size"),
        (URL, {"maxPoolSize": -1}, ValueError, "maxPoolSize"),
        (URL, {"maxPoolSize": 1, "max_size": 2}, ConfigurationError, "same setting"),
        (URL, {"minPoolSize": 3, "max_size": 2}, ValueError, "min_size"),
        (URL, {"suffix": [SECRET]}, TypeError, "suffix"),
        (URL, {"batch": "maybe"}, ValueError, "batch"),
        (URL, {"credentials": ("ann", SECRET)}, TypeError, "credentials"),
        (URL, {"credentials": dict}, ConfigurationError, "not both"),
        (URL, {"tlsInsecure": True, "tlsAllowInvalidCertificates": True}, InvalidURI, "simultaneously"),
        (URL, {"tlsCAFile": "missing.pem"}, FileNotFoundError, "tlsCAFile"),
    ],
)
def test_the_error_names_the_fault_and_no_secret_and_leaves_no_key(make, url, options, kind, named):
    with pytest.raises(kind, match=named) as caught:
        make(url, **options)
    assert SECRET not in "".join(traceback.format_exception(caught.value, limit=0))
    assert not greenpool.stats()


def test_an_unreachable_server_gives_pymongos_usual_error():
    client = MongoClient(HOST, free_port(), serverSelectionTimeoutMS=700)
    with pytest.raises(ServerSelectionTimeoutError, match=r"refused|REFUSED"):
        client.admin.command("ping")
