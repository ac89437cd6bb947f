"""A Django project with two databases and a replica."""

import json
import os

SECRET_KEY = "unused"
ALLOWED_HOSTS = ["*"]
INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth", "django.contrib.postgres", __package__]
ROOT_URLCONF = f"{__package__}.site"
STATIC_URL = "/static/"  # the live server wants one


def database(name, **more):
    server = {"HOST": "127.0.0.1", "PORT": os.environ["POSTGRES_PORT"], "USER": "postgres"}
    options = json.loads(os.environ.get("OPTIONS", '{"pool": {"min_size": 2}}'))
    return {"ENGINE": "greenpool.adapters.django.postgresql", "NAME": name, "OPTIONS": options, **server, **more}


DATABASES = {
    "default": database(os.environ["NAME"]),
    "replica": database(os.environ["NAME"], TEST={"MIRROR": "default"}),
    "archive": database(os.environ["NAME"] + "_archive"),
}
