"""Each option of PyMongo's has its plain effect, or fails as it does there."""

import datetime
import ssl
import traceback
import warnings
from urllib.parse import urlencode

import certifi
import mongoengine
import pytest
from bson import SON
from bson.binary import UuidRepresentation
from bson.codec_options import TypeRegistry
from pymongo import common
from pymongo.driver_info import DriverInfo
from pymongo.errors import InvalidURI
from pymongo.read_preferences import Nearest
from pymongo.server_api import ServerApi

import greenpool
from tests.mongo.support import Commands, PlainClient, twins

HOST = "127.0.0.1:1"  # never connected to
URL = f"mongodb://{HOST}/shop"
SRV_URL = "mongodb+srv://cluster.greenpool.test/"
USER = {"username": "ann", "password": "hunter2"}

IN_URL_OR_KEYWORD = [
    {"appName": "a b&c"},
    {"authMechanism": "SCRAM-SHA-1", "authSource": "other"},
    {"authMechanism": "GSSAPI", "authMechanismProperties": "SERVICE_NAME:db,CANONICALIZE_HOST_NAME:true"},
    {"compressors": "zlib", "zlibCompressionLevel": "3"},
    {"connectTimeoutMS": "1500", "socketTimeoutMS": "2500", "serverSelectionTimeoutMS": "0", "timeoutMS": "3500"},
    {"connectTimeoutMS": "0", "socketTimeoutMS": "0", "timeoutMS": "0"},
    {"directConnection": "true", "replicaSet": "rs"},
    {"loadBalanced": "true"},
    {"heartbeatFrequencyMS": "700", "localThresholdMS": "0", "serverMonitoringMode": "poll"},
    {"journal": "true", "w": "2", "wTimeoutMS": "10", "readConcernLevel": "majority"},
    {"fsync": "true", "w": "majority"},
    {"maxIdleTimeMS": "1500", "maxConnecting": "3", "maxPoolSize": "7", "minPoolSize": "2"},
    {"waitQueueTimeoutMS": "250", "waitQueueMultiple": "2"},
    {"readPreference": "secondary", "readPreferenceTags": "zone:a,rack:1", "maxStalenessSeconds": "100"},
    {"retryReads": "false", "retryWrites": "false"},
    {"ssl": "true"},
    {"tls": "true", "tlsInsecure": "true"},
    {"tls": "true", "tlsAllowInvalidCertificates": "true"},
    {"tls": "true", "tlsAllowInvalidHostnames": "true"},
    {"tlsCAFile": certifi.where()},
    {"tz_aware": "true", "unicode_decode_error_handler": "ignore", "datetime_conversion": "DATETIME_AUTO"},
    {"uuidRepresentation": "javaLegacy"},
    {"maxAdaptiveRetries": "1", "enableOverloadRetargeting": "true"},
    {"tlsDisableOCSPEndpointCheck": "true", "tls": "true"},
    # PyMongo refuses these.
    {"authSource": ""},
    {"tls": "true", "ssl": "false"},
    {"tls": "false", "tlsCAFile": certifi.where()},
    {"tlsInsecure": "true", "tlsAllowInvalidHostnames": "true"},
    {"tlsCRLFile": "missing.pem"},
    {"tlsCertificateKeyFile": "missing.pem", "tlsCertificateKeyFilePassword": "hunter2"},
    {"loadBalanced": "true", "replicaSet": "rs"},
    {"minPoolSize": "3", "maxPoolSize": "2"},
    {"journal": "true", "fsync": "true"},
    {"readPreferenceTags": "zone:a"},
    {"srvServiceName": "other"},
    *([{"srvAllowedHostsSuffix": ".greenpool.test"}] if "srvallowedhostssuffix" in common.VALIDATORS else []),
    {"srvMaxHosts": "2"},
    # In a URL, it warns of these and ignores them.
    {"maxPoolSize": "many", "wTimeoutMS": "", "retryWrites": "perhaps", "readPreference": "any", "appName": "kept"},
    {"socketKeepAlive": "true", "useUnifiedTopology": "true", "poolSize": "5", "slaveOk": "true", "safe": "true"},
    {"3t.uriVersion": "3", "3t.connection.name": "ann@live", "3t.sslTlsVersion": "TLS", "3t.alwaysShowAuthDB": "true"},
]
KEYWORD_ONLY = [
    {"document_class": SON, "tz_aware": True, "tzinfo": datetime.UTC},
    {"type_registry": TypeRegistry(fallback_encoder=str)},
    {"read_preference": Nearest([{"zone": "a"}]), "server_selector": list},
    {"event_listeners": [Commands()], "driver": DriverInfo("library", "1"), "server_api": ServerApi("1")},
    {"max_adaptive_retries": 1, "enable_overload_retargeting": True},
    {"authMechanism": "MONGODB-OIDC", "authOIDCAllowedHosts": [], "authMechanismProperties": {"ENVIRONMENT": "k8s"}},
    {"maxPoolSize": None, "socketTimeoutMS": None, "connectTimeoutMS": None, "replicaSet": None},
    {"srv_host_validator": bool},
]


def plain_data(value, depth=4):
    """PyMongo's option objects, down to what can be compared."""
    if isinstance(value, ssl.SSLContext):
        return value.verify_mode, value.check_hostname, value.cert_store_stats()
    if isinstance(value, list | tuple):
        return [plain_data(item, depth) for item in value]
    if type(value).__module__.startswith(("pymongo.", "bson.")) and depth:
        names = [name for name in dir(value) if not name.startswith("_") and not callable(getattr(value, name))]
        return {name: plain_data(getattr(value, name), depth - 1) for name in names if name != "lock"}
    return value


def outcome(make, url, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            client = make(url, connect=False, **keywords)
        except Exception as error:
            return type(error)
    pool_options = client.options.pool_options
    hidden = [pool_options._credentials, pool_options._ssl_context, pool_options._compression_settings]
    return plain_data([client.options, *hidden, client._timeout]), bool(caught)


def assert_alike(url, **keywords):
    assert outcome(greenpool.MongoClient, url, **keywords) == outcome(PlainClient, url, **keywords)


def test_the_cases_name_every_option():
    named = {name.lower() for case in (*IN_URL_OR_KEYWORD, *KEYWORD_ONLY, USER) for name in case}
    assert set(common.VALIDATORS) - named == {"connect", "auto_encryption_opts"}  # these have tests of their own


@pytest.mark.parametrize("options", IN_URL_OR_KEYWORD, ids=",".join)
def test_an_option_has_its_plain_effect_in_the_url_and_as_a_keyword(options):
    assert_alike(f"mongodb://ann:hunter2@{HOST}/shop?{urlencode(options)}")
    if "srvMaxHosts" not in options:  # PyMongo refuses it with a URL, and takes it with a bare host
        assert_alike(URL, **USER, **options)


@pytest.mark.parametrize("keywords", KEYWORD_ONLY, ids=",".join)
def test_a_keyword_has_its_plain_effect(keywords):
    assert_alike(URL, **keywords)


@pytest.mark.parametrize(
    ("url", "keywords"),
    [
        (f"{URL}?w=1&ssl=true", {"w": 2, "ssl": False}),
        (f"{URL}?tls=true", {"ssl": False}),
        (f"{URL}?readPreference=secondary", {"read_preference": Nearest()}),
        (f"mongodb://bob:other@{HOST}", USER),
        (f"mongodb://{HOST},127.0.0.1:2/?directConnection=true", {}),
        (f"{SRV_URL}?directConnection=true", {}),
        (f"{SRV_URL}?tls=false&srvMaxHosts=2&srvServiceName=other", {}),
        (f"{URL}?w=1&w=2", {}),
        (f"{URL}?w=1;journal=true&appName=a", {}),
        ("mongodb://127.0.0.1:port", {}),
        ("mongodb://127.0.0.1/a b", {}),
        ("mongodb://", {}),
    ],
)
def test_urls_and_keywords_combine_as_in_pymongo(url, keywords):
    assert_alike(url, **keywords)


@twins
def test_mongoengines_uuid_keyword_beats_the_url(make):
    url = f"{URL}?uuidRepresentation=javaLegacy"
    with warnings.catch_warnings(action="ignore"):
        client = mongoengine.connect(host=url, uuidRepresentation="standard", mongo_client_class=make, connect=False)
    mongoengine.disconnect()
    assert client.codec_options.uuid_representation == UuidRepresentation.STANDARD


@pytest.mark.parametrize(
    "option", ["tsl=true", "tls=yes", "sslValidate=true", "ssl_ca_certs=ca.pem", "authMechanism=SCRAM", "athSource=a"]
)
def test_a_faulty_option_that_could_weaken_tls_or_authentication_is_an_error(option):
    with pytest.raises(InvalidURI, match="could weaken"):
        greenpool.MongoClient(f"{URL}?{option}")


@pytest.mark.parametrize(
    "url",
    [
        f"mongodb://ann:x?hunter=2@{HOST}",
        f"mongodb://ann:12?hunter=2@{HOST}/shop?w=1",
        f"mongodb://ann:12?w=1&hunter=2@{HOST}",
        f"mongodb://ann:12?maxPoolSize=hunter&w=2@{HOST}",
        f"mongodb://ann:x@y?hunter=2@{HOST}",
        f"mongodb://ann:12/x?hunter=2@{HOST}",
        f"mongodb://ann:12/x?hunterpass=2@{HOST}",
        f"{URL}?tlsCertificateKeyFilePassword=x&hunter=2",
        f"{URL}?tlsCertificateKeyFilePassword=x&hunter2",
    ],
)
def test_no_part_of_an_unescaped_password_is_shown(url):
    with warnings.catch_warnings(action="error"), pytest.raises((InvalidURI, UserWarning)) as caught:
        greenpool.MongoClient(url)
    assert "hunter" not in "".join(traceback.format_exception(caught.value, limit=0))
