from tests.frameworks.django_site import database, engine
from tests.frameworks.engines import create, poolclass

__all__ = ["create", "database", "engine", "poolclass"]
