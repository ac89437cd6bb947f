from celery import Celery
from django.apps import apps
from django.conf import settings

from greenpool.adapters.celery import install

app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
if settings.GREENPOOL:
    install(app)


@app.task
def price(order_id):
    order = apps.get_model("shop", "Order").objects.get(pk=order_id)
    order.total = order.customer * 3
    order.save()
    return order.total
