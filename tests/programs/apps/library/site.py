"""Queries on import, before a server forks, and then has Django and SQLAlchemy echo each request's token."""

import os

import sqlalchemy
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import JsonResponse
from django.urls import path

from greenpool.adapters.sqlalchemy import FairPool

application = get_wsgi_application()
url = f"postgresql+pg8000://postgres@127.0.0.1:{os.environ['POSTGRES_PORT']}/postgres"
engine = sqlalchemy.create_engine(url, poolclass=FairPool, connect_args={"ssl_context": False})


def echo(token):
    with connection.cursor() as cursor, engine.connect() as other:
        cursor.execute("SELECT %s::text", [token])
        return [cursor.fetchone()[0], other.scalar(sqlalchemy.text("SELECT CAST(:t AS text)"), {"t": token})]


echo("on import")  # Django's connection stays checked out

urlpatterns = [path("<token>", lambda _, token: JsonResponse({"pid": os.getpid(), "replies": echo(token)}))]
