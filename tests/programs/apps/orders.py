"""`orders.py RUNTIME URL STEP...`: takes the steps in order, and prints whether greenlets then share the pool."""

import importlib
import sys
import warnings

warnings.simplefilter("ignore")
runtime, url, *steps = sys.argv[1:]


def patch(library, **options):
    if library == "gevent":
        importlib.import_module("gevent.monkey").patch_all(**options)
    else:
        importlib.import_module("eventlet").monkey_patch(**options)


def take_steps():
    for step in steps:
        verb, _, what = step.partition(" ")
        if verb == "import":
            importlib.import_module(what)
        elif step == "patch":
            patch(runtime)
        elif verb == "patch":
            patch(what)
        elif verb == "skip":
            patch(runtime, **{what: False})
        elif verb == "make":
            greenpool = importlib.import_module("greenpool")
            client, things = greenpool.MongoClient(url, maxPoolSize=3, suffix=what), greenpool.Pool(object, max_size=3)
        else:
            client.admin.command("ping")
            with things.lease():
                pass
    return client, things


def crowd(client, things):
    """Three greenlets each have a connection at the same moment, while others queue."""
    green = importlib.import_module(runtime)
    pool = sys.modules["greenpool"].get_pool(client)
    started, holding, outcomes = [], set(), []

    def work():
        started.append(None)
        try:
            with pool.lease(), things.lease():
                holding.add(client.admin.command("hello")["connectionId"])
                while (len(holding) < 3 or len(started) < 10) and not outcomes:
                    green.sleep(0.001)
            outcomes.append(None)
        except Exception as error:
            outcomes.append(error)

    for _ in range(10):
        green.spawn(work)
    while len(outcomes) < 10:
        green.sleep(0.001)
    for error in filter(None, outcomes):
        raise error
    assert len(holding) == 3


try:
    crowd(*take_steps())
except Exception as error:
    print(f"{type(error).__name__}: {error}")
else:
    print("works")
