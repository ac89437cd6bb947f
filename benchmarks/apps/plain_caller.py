"""One long-lived thread of an unpatched process calls tasks. It prints its figures."""

import json
import sys
import time

from benchmarks.apps.tasks import copy


def cpu(request, count: int) -> float:
    request()
    started = time.process_time()
    for _ in range(count):
        request()
    return (time.process_time() - started) / count * 1e6


COUNT = int(sys.argv[1])
figures = {"thread_get": cpu(lambda: copy.delay().get(timeout=60), COUNT)}
figures["thread_delay"] = cpu(lambda: copy.apply_async(queue="unread"), COUNT)
print(json.dumps(figures))
