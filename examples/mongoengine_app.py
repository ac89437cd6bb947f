"""python examples/mongoengine_app.py"""

from gevent import monkey

monkey.patch_all()

import os

import gevent
import mongoengine

import greenpool

client = mongoengine.connect(
    "blog", host=os.environ["MONGODB_URI"], mongo_client_class=greenpool.MongoClient, maxPoolSize=5
)


class Post(mongoengine.Document):
    title = mongoengine.StringField(required=True)


Post.drop_collection()
gevent.joinall([gevent.spawn(Post(title=f"Post {number}").save) for number in range(200)], raise_error=True)
print(Post.objects.count(), "posts over", greenpool.get_pool(client).stats().created, "connections")
