"""HTTP requests and responses, and adapters for httpx and WSGI."""
