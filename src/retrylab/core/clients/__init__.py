"""The HTTP, Redis and database clients that `World` and `Process` provide."""
