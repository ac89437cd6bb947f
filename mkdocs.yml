site_name: greenpool
site_description: A fair, keyed, greenlet-local connection pool for gevent, eventlet and Celery
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - tables
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            filters: ["!^_"]
nav:
  - index.md
  - Databases: [pymongo.md, libraries.md, redis.md, sql.md, leases.md]
  - Frameworks: [django.md, sqlalchemy.md, celery.md, wsgi.md, patching.md]
  - Running it:
      [troubleshooting.md, settings.md, sizing.md, tenants.md, keys.md, outages.md, metrics.md, tracing.md, direct.md, batching.md, testing.md]
  - Evidence: [promises.md, conformance.md, benchmarks.md]
  - Reference: [api.md, extending.md, architecture.md]
