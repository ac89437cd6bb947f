import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.semconv._incubating.attributes import db_attributes
from opentelemetry.semconv._incubating.metrics import db_metrics

import greenpool
from greenpool._api.registry import registry
from greenpool.metrics import opentelemetry
from tests.support import eventually, lease_once, run_program

POOL = "tests.support.Factory"


@pytest.fixture
def reader():
    return InMemoryMetricReader()


@pytest.fixture(autouse=True)
def provider(reader):
    opentelemetry.install(provider := MeterProvider([reader], shutdown_on_exit=False))
    yield provider
    opentelemetry.uninstall(provider)


def metrics(reader):
    data = reader.get_metrics_data()
    scopes = [scope for resource in (data.resource_metrics if data else ()) for scope in resource.scope_metrics]
    return [metric for scope in scopes if scope.scope.name == "greenpool" for metric in scope.metrics]


def collect(reader):
    return {
        (metric.name.removeprefix("db.client.connection."), *point.attributes.values()): (
            point.count if hasattr(point, "count") else point.value
        )
        for metric in metrics(reader)
        for point in metric.data.data_points
    }


def test_a_collection_tells_what_happened(reader, provider, busy_pool):
    opentelemetry.install(provider)
    busy_pool()
    expected = {
        ("count", POOL, "idle"): 0,
        ("count", POOL, "used"): 1,
        ("pending_requests", POOL): 1,
        ("limit", POOL): 1,
        ("idle.min", POOL): 0,
        ("greenpool.connection.closed", POOL, "broken"): 1,
        ("timeouts", POOL): 1,
        ("wait_time", POOL): 2,
        ("use_time", POOL): 1,
        ("create_time", POOL): 2,
    }
    eventually(lambda: collect(reader) == expected)


def test_names_and_units_are_the_conventions(reader, busy_pool):
    busy_pool()
    meter = MeterProvider(shutdown_on_exit=False).get_meter("conventions")
    standard = [metric for metric in metrics(reader) if metric.name.startswith("db.")]
    attributes = {db_attributes.DB_CLIENT_CONNECTION_POOL_NAME, db_attributes.DB_CLIENT_CONNECTION_STATE}
    assert len(standard) == 8
    for metric in standard:
        maker = f"create_{metric.name.replace('.', '_')}"
        # The Python package of the conventions may still know `limit` by its old name.
        model = getattr(db_metrics, maker if hasattr(db_metrics, maker) else maker.replace("limit", "max"))(meter)
        assert model.name in (metric.name, metric.name.replace("limit", "max")) and metric.unit == model.unit
        point = metric.data.data_points[0]
        assert set(point.attributes) <= attributes
        assert metric.unit != "s" or 0 < point.explicit_bounds[0] < 0.001


def test_suffixes_and_secrets_stay_out(reader):
    for number in range(300):
        lease_once(greenpool.get_pool(dict, suffix=number, password="hunter2"))
    assert {key[1] for key in collect(reader)} == {"builtins.dict"}
    assert collect(reader)["count", "builtins.dict", "idle"] == 300


def test_it_can_be_uninstalled_and_installed_again(reader, provider):
    opentelemetry.uninstall(provider)
    lease_once(pool := greenpool.Pool(dict))
    assert not registry.commons.listeners.every and collect(reader) == {}
    opentelemetry.install(provider)
    assert collect(reader)["count", pool.name, "idle"] == 1


def test_the_global_provider_may_be_set_later():
    run_program("""
        import greenpool.metrics.opentelemetry
        greenpool.metrics.opentelemetry.install()
        from opentelemetry.metrics import set_meter_provider
        from opentelemetry.sdk.metrics import MeterProvider, export
        set_meter_provider(MeterProvider([reader := export.InMemoryMetricReader()]))
        (pool := greenpool.Pool(dict)).current()
        text = reader.get_metrics_data().to_json()
        assert "db.client.connection.count" in text and "db.client.connection.wait_time" in text
    """)
