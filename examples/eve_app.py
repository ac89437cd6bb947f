"""gunicorn --worker-class gevent examples.eve_app:app"""

import os

import greenpool

greenpool.patch_pymongo()

from eve import Eve

from greenpool.adapters.wsgi import Middleware

app = Eve(
    settings={
        "MONGO_URI": os.environ["MONGODB_URI"],
        "MONGO_DBNAME": "catalogue",
        "MONGO_OPTIONS": {"maxPoolSize": 5, "appname": "catalogue"},
        "DOMAIN": {"products": {"schema": {"name": {"type": "string"}}, "resource_methods": ["GET", "POST"]}},
    }
)
app.wsgi_app = Middleware(app.wsgi_app)


@app.get("/pool")
def show_pool():
    return {"open": greenpool.get_pool(app.data.driver.db.client).stats().open}
