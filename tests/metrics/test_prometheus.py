import gc

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import greenpool
from greenpool._api.registry import registry as records
from greenpool.metrics import prometheus
from tests.support import Factory, Task, eventually, lease_once, run_program

POOL = "tests.support.Factory"


@pytest.fixture
def registry():
    prometheus.install(registry := CollectorRegistry(), max_names=5)
    yield registry
    prometheus.uninstall(registry)


def scrape(registry):
    families = text_string_to_metric_families(generate_latest(registry).decode())
    samples = [sample for family in families for sample in family.samples]
    return {
        (sample.name.removeprefix("greenpool_"), *sample.labels.values()): sample.value
        for sample in samples
        if not sample.name.endswith(("_bucket", "_created", "_sum"))
    }


def test_a_scrape_tells_what_happened(registry, busy_pool):
    prometheus.install(registry)  # an app factory may run twice
    busy_pool()
    expected = {
        ("connections", POOL, "idle"): 0,
        ("connections", POOL, "used"): 1,
        ("waiting", POOL): 1,
        ("max_size", POOL): 1,
        ("closed_total", POOL, "broken"): 1,
        ("timeouts_total", POOL): 1,
        ("wait_seconds_count", POOL): 2,
        ("use_seconds_count", POOL): 1,
        ("connect_seconds_count", POOL): 2,
    }
    eventually(lambda: scrape(registry) == expected)


def test_gauges_fall_to_zero_when_a_pool_closes(registry):
    lease_once(pool := greenpool.Pool(Factory()))
    assert scrape(registry)["connections", POOL, "idle"] == 1
    pool.close()
    assert scrape(registry)["connections", POOL, "idle"] == 0


def test_ten_thousand_suffixes_are_one_label(registry):
    pools = [greenpool.get_pool(dict, suffix=f'tenant"{number}') for number in range(10_000)]
    for pool in pools[::100]:
        lease_once(pool)
    values = scrape(registry)
    assert {key[1] for key in values} == {"builtins.dict"}
    assert values["connections", "builtins.dict", "idle"] == values["wait_seconds_count", "builtins.dict"] == 100


def test_labels_are_bounded_and_hold_no_secret(registry):
    pools = [greenpool.get_pool(f"redis://:hunter2@cache/{db}", suffix={"token": "hunter3"}) for db in range(50)]
    assert {key[1] for key in scrape(registry)} == {"other", *(pool.name.partition("#")[0] for pool in pools[:5])}
    assert b"hunter" not in generate_latest(registry)


def test_a_release_in_a_finalizer_does_not_wait_for_a_lock_that_a_scrape_holds(registry):
    pool = greenpool.Pool(Factory())
    lease_once(pool)
    lock = prometheus.records(prometheus._Installed)[registry]._children["release", POOL]._sum._lock

    def collect_under_the_lock():
        cycle = [leave_a_generator_holding(pool)]
        cycle.append(cycle)
        lock.acquire()
        del cycle
        gc.collect()

    def leave_a_generator_holding(pool):
        def hold():
            with pool.lease():
                yield

        next(generator := hold())
        return generator

    task = Task(collect_under_the_lock)
    try:
        task.result(5)
    finally:
        lock.release()
    eventually(lambda: scrape(registry)["use_seconds_count", POOL] == 2)


def test_uninstall_leaves_nothing(registry):
    prometheus.uninstall(registry)
    assert not records.commons.listeners.every and scrape(registry) == {}


def test_multiprocess_mode_sums_the_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    run_program("""
        import os, socket, greenpool
        from prometheus_client import CollectorRegistry, generate_latest, multiprocess
        from greenpool.runtime import current_hub
        from greenpool.metrics import prometheus
        from tests.support import eventually

        prometheus.install()
        multiprocess.MultiProcessCollector(files := CollectorRegistry())
        pool = greenpool.Pool(dict)

        def value(name, **labels):
            return files.get_sample_value(f"greenpool_{name}", {"pool": "builtins.dict", **labels})

        here, there = socket.socketpair()
        child = os.fork()
        generate_latest()  # it makes this process's files, which 0.20 cannot read while they are being made
        pool.current()
        if not child:
            here.close()
            there.send(b"ready")
            there.recv(1)
            os._exit(0)
        assert here.recv(5)
        eventually(lambda: value("connections", state="used") == 2)
        here.close()
        assert os.waitpid(child, 0)[1] == 0 and value("wait_seconds_count") == 2
        multiprocess.mark_process_dead(child)
        greenpool.close_all()
        eventually(lambda: current_hub().is_quiet())
        assert value("connections", state="used") == value("connections", state="idle") == 0
    """)
