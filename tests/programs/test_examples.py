"""Each example, run the way that its first line says."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

from tests.mongo.support import failing
from tests.programs.support import MONITORS, Browser, counting_connections, fetch_json
from tests.support import run_program
from tools.servers import wait_until
from tools.workers import CeleryWorker, Gunicorn, Program

GREEN_WORKER = ("--pool", "gevent", "--concurrency", "200")


def at_once(function, count=100):
    with ThreadPoolExecutor(25) as threads:
        return list(threads.map(function, range(count)))


def test_celery_worker(worker_env, broker, admin):
    tasks = [broker.send("place_order", number, "tea") for number in range(400)]
    with (
        counting_connections(admin, "shop-worker") as counts,
        CeleryWorker("examples.celery_worker", *GREEN_WORKER, env=worker_env) as worker,
    ):
        assert [broker.result(task) for task in tasks] == list(range(400))
        # A countdown runs on the timer that would warn, and tasks that only borrow give it no cause.
        broker.run("place_order", 0, "tea", countdown=1.2)
        assert "can lend to" not in worker.log
        assert "Traceback" not in worker.log
    assert admin.shop.orders.count_documents({"item": "tea"}) == 400
    assert 0 < max(counts) <= 20 + MONITORS


def test_celerys_mongodb_backend_shares_one_pool(worker_env, broker, admin):
    tasks = {broker.send("add", number, 1): str(number + 1) for number in range(400)}
    results = admin.results.celery_taskmeta
    with (
        counting_connections(admin, "results") as counts,
        CeleryWorker("examples.celery_results", *GREEN_WORKER, env=worker_env) as worker,
    ):
        wait_until(lambda: results.count_documents({"status": "SUCCESS"}) == 400, "the results")
        (figures,) = (each for name, each in broker.inspect(worker)["pools"].items() if name.startswith("mongodb"))
    assert {each["_id"]: each["result"] for each in results.find()} == tasks
    assert 0 < figures["created"] <= 10
    assert 0 < max(counts) <= 10 + MONITORS


def test_flask(env):
    with Gunicorn("examples.flask_app:app", env=env) as server, Browser(server) as browser:
        assert browser.fetch("/notes/a").status == 404
        for name in "ba":
            assert browser.fetch(f"/notes/{name}", "PUT", {"text": name * 3}).status == 204
        assert browser.json("/notes/a") == {"_id": "a", "text": "aaa"}
        assert browser.fetch("/notes").body == b"aaa\nbbb\n"


def test_flask_pymongo(env):
    with Gunicorn("examples.flask_pymongo_app:app", "--preload", env=env) as server, Browser(server) as browser:
        made = at_once(lambda number: fetch_json(server, "/books", "POST", {"pages": number})["id"])
        assert browser.json(f"/books/{made[7]}")["pages"] == 7
        assert browser.fetch(f"/books/{'0' * 24}").status == 404
        assert 0 < browser.json("/pool")["open"] <= 5


def test_eve(env):
    with Gunicorn("examples.eve_app:app", env=env) as server:
        made = at_once(lambda number: fetch_json(server, "/products", "POST", {"name": f"p{number}"})["_id"])
        assert fetch_json(server, f"/products/{made[7]}")["name"] == "p7"
        assert fetch_json(server, "/products")["_meta"]["total"] == 100
        assert 0 < fetch_json(server, "/pool")["open"] <= 5


def test_django(env, admin):
    with (
        counting_connections(admin, "counter") as counts,
        Gunicorn("examples.django_app:application", "--keep-alive=60", env=env) as server,
    ):
        browsers = [Browser(server) for _ in range(10)]  # twice the pool's size, and each stays connected
        assert [browser.json("/visits/home")["n"] for browser in browsers] == list(range(1, 11))
        assert sorted(at_once(lambda _: fetch_json(server, "/visits/home")["n"])) == list(range(11, 111))
        for browser in browsers:
            browser.close()
    assert 0 < max(counts) <= 5 + MONITORS


def test_mongoengine(mongo, monkeypatch):
    monkeypatch.setenv("MONGODB_URI", mongo.url)
    output = run_program(
        """
        import runpy

        example = runpy.run_path("examples/mongoengine_app.py")
        mongoengine, greenpool = example["mongoengine"], example["greenpool"]
        mongoengine.disconnect()
        again = mongoengine.connect(
            "blog", host=example["os"].environ["MONGODB_URI"], mongo_client_class=greenpool.MongoClient, maxPoolSize=5
        )
        assert greenpool.get_pool(again) is greenpool.get_pool(example["client"])
        assert example["Post"].objects(title="Post 7").count() == 1
        """,
        runtime="threads",
    )
    assert re.fullmatch(r"200 posts over [1-5] connections\n", output)


def test_the_eventlet_service_finishes_its_requests_at_sigterm(env, admin):
    with Program("-W", "ignore", "examples/eventlet_service.py", env=env) as service, ThreadPoolExecutor() as threads:
        assert fetch_json(service, "/") == {"ticket": 1}
        assert sorted(at_once(lambda _: fetch_json(service, "/")["ticket"])) == list(range(2, 102))
        with failing(admin, "tickets", ["findAndModify"], 1, blockConnection=True, blockTimeMS=700) as entered:
            last = threads.submit(fetch_json, service, "/")
            entered()
            service.send(signal.SIGTERM)
            assert last.result() == {"ticket": 102}
        assert (service.wait(), service.stderr) == (0, "")
