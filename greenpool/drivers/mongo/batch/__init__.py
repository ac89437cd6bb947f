"""`batch=True`: merges concurrent greenlets' small operations."""

from greenpool.drivers.mongo.batch import seam as seam  # checks PyMongo before the others import its parts
