"""`"ENGINE": "greenpool.adapters.django.postgresql"`"""
