import os

from celery import Celery
from django.db import connection

app = Celery(broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])


@app.task(name="backend")
def backend():
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid() FROM pg_sleep(0.01)")
        return cursor.fetchone()[0]
