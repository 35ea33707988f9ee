"""Declare tools, serve them over HTTP, and call them with a safe retry policy."""

import lazy_loader

# The names in __init__.pyi are imported lazily, so that a client loads no redis-py or Starlette.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
