"""A simulated operating system for a child process: its clock, threads, sockets and signals.

Libraries run on it unmodified, including asyncio's event loop and uvicorn.
"""
