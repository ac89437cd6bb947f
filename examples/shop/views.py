from django.core.cache import cache
from django.http import HttpResponse, JsonResponse
from django.urls import path

import greenpool
from examples.shop.models import Order, Visit
from examples.shop.tasks import price


def order(request, customer):
    greeting = cache.get_or_set(f"greeting:{customer}", f"Hello, {customer}")
    placed = Order.objects.create(customer=customer)
    Visit(customer=customer).save()
    cache.set(f"latest:{customer}", placed.pk)
    return JsonResponse({"greeting": greeting, "total": price.delay(placed.pk).get(timeout=60)})


def pools(request):
    response = HttpResponse(content_type="text/plain")
    greenpool.report(file=response)
    return response


urlpatterns = [path("orders/<int:customer>", order), path("pools", pools)]
