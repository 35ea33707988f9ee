"""A minimal agent loop and its fault-tolerant components. Import from the submodules."""
