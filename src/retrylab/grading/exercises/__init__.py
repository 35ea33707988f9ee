"""Exercise definitions, their catalog, hidden checks and handouts."""
