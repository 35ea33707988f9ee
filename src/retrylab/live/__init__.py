"""Run the simulator's scenarios and plans on real processes, sockets and Redis."""

import lazy_loader

# The names in __init__.pyi load on first use, so that a live process does not import the runner.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
