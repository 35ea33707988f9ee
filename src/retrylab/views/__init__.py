"""Diagrams, tables, charts and widgets that display results without modifying them."""

import lazy_loader

# The names in __init__.pyi are imported lazily, so that grading does not import matplotlib or
# ipywidgets.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
