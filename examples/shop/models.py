import mongoengine
from django.db import models


class Order(models.Model):
    customer = models.IntegerField()
    total = models.IntegerField(null=True)


class Visit(mongoengine.Document):
    customer = mongoengine.IntField()
