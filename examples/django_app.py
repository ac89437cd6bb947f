"""gunicorn --worker-class gevent examples.django_app:application"""

import os
import secrets

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse
from django.urls import path

import greenpool
from greenpool.adapters.wsgi import Middleware

settings.configure(ROOT_URLCONF=__name__, SECRET_KEY=secrets.token_hex(), ALLOWED_HOSTS=["127.0.0.1"])

pool = greenpool.get_pool(os.environ["MONGODB_URI"], max_size=5, appname="counter")


def visit(request, page):
    pages = pool.current().counter.pages
    return JsonResponse(pages.find_one_and_update({"_id": page}, {"$inc": {"n": 1}}, upsert=True, return_document=True))


urlpatterns = [path("visits/<page>", visit)]

# In a project, this is the last line of wsgi.py.
application = Middleware(get_wsgi_application(), retry_after=1)
