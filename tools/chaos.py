"""`python -m tools.chaos [--seconds 600] [--batch] [--runtime eventlet]`: the storms, on our client and PyMongo's.

The two run side by side, each in a process and on a server of its own. It fails if ours shows any damage.
"""

import argparse
import json
import logging
import subprocess
import sys
import time
from collections import Counter
from functools import partial

from tools.runtimes import patch

WARM_UP_ROUNDS = 3  # until the allocator has seen the storms' peak
MEMORY_NOISE_MB = 5


def rage(contender: str, options: argparse.Namespace) -> Counter[str]:
    patch(options.runtime)
    import pymongo

    import greenpool
    from greenpool.testing import Relay
    from tools import census
    from tools.servers import HOST, ReplicaSet
    from tools.storms import RECOVERY, SIZE, Storm

    logging.getLogger("greenpool").setLevel(logging.ERROR)  # it warns of each transaction that it ends
    runtime = __import__(options.runtime)
    damage: Counter[str] = Counter()

    def new_storm(client: pymongo.MongoClient) -> Storm:
        return Storm(client, admin, runtime.Timeout, runtime.spawn, seed=damage["rounds"])

    def assess(storm: Storm, kind: str) -> bool:
        """Add up what a storm did, and say whether it damaged the client."""
        time.sleep(1)
        left_open = admin.admin.command("serverStatus")["transactions"]["currentOpen"]
        admin.admin.command("killAllSessions", [])
        lost = storm.lost_slots()
        damage.update(
            {
                "operations completed": storm.counts["completed"],
                "operations timed out": storm.counts["timed out"],
                "slots lost": lost,
                "replies crossed": storm.counts["crossed"],
                "errors other than the caller's timeout": storm.foreign.total(),
                "callers stuck": storm.counts["stuck"],
                "acknowledged writes lost": storm.counts["lost writes"],
                "transactions half done": storm.half_done(),
                "transactions left open after 1 s": left_open,
                f"silent faults not healed within {RECOVERY:g} s": storm.counts["slow recoveries"],
            }
        )
        print(f"  {contender}: round {damage['rounds']}, {kind}: {lost} slots lost", file=sys.stderr)
        return bool(lost or storm.foreign)

    def discard(client: pymongo.MongoClient) -> None:
        with runtime.Timeout(2, False):
            (greenpool.get_pool(client) if contender == "greenpool" else client).close()

    with ReplicaSet() as servers, pymongo.MongoClient(servers.url) as admin:
        url = f"mongodb://{servers.hosts}/chaos?replicaSet={servers.name}&maxPoolSize={SIZE}"
        make = partial(greenpool.MongoClient, batch=options.batch) if contender == "greenpool" else pymongo.MongoClient
        client, baseline, until = None, None, time.monotonic() + options.seconds
        while time.monotonic() < until or damage["rounds"] <= WARM_UP_ROUNDS:
            damage["rounds"] += 1
            for kind in ("queries", "inserts", "transactions"):
                client = make(url) if client is None else client
                storm = new_storm(client)
                getattr(storm, kind)(seconds=3)
                if assess(storm, kind) and contender != "greenpool":
                    discard(client)  # it would serve nobody in the next storm
                    client = None
            with Relay(servers.members[0].port) as relay:
                storm = new_storm(make(f"mongodb://{HOST}:{relay.port}/chaos?directConnection=true&maxPoolSize={SIZE}"))
                storm.silences(3, relay)
                relay.reset()  # idle connections that are still silent would pass for lost slots
                assess(storm, "silences")
                discard(storm.client)
            time.sleep(2)  # a closed client's monitors finish their sleep
            census.return_free_memory()
            now = census.sockets(), census.greenlets(), census.resident_bytes() / 1e6
            if damage["rounds"] == WARM_UP_ROUNDS:
                baseline = now
    for what, before, after in zip(("sockets", "greenlets", "memory, MB"), baseline, now, strict=True):
        damage[f"growth of {what}"] = max(round(after - before), 0)
    return damage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--batch", action="store_true")
    parser.add_argument("--runtime", choices=("gevent", "eventlet"), default="gevent")
    parser.add_argument("--only", choices=("greenpool", "PyMongo"), help="run one of them here, and print JSON")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(rage(options.only, options)))
        return
    command = [sys.executable, "-m", "tools.chaos", *sys.argv[1:], "--only"]
    runs = [subprocess.Popen([*command, each], stdout=subprocess.PIPE) for each in ("greenpool", "PyMongo")]
    ours, theirs = [json.loads(output) for output in [run.communicate()[0] for run in runs]]
    print("| | greenpool | PyMongo alone |\n|---|---|---|")
    for what, count in ours.items():
        print(f"| {what.capitalize().replace('mb', 'MB')} | {count:,} | {theirs[what]:,} |")
    harmless = {"growth of memory, MB": MEMORY_NOISE_MB}
    faults = [what for what in ours if not what.startswith(("rounds", "operations"))]
    sys.exit(any(ours[what] > harmless.get(what, 0) for what in faults))


if __name__ == "__main__":
    main()
