"""The code that runs inside a child process, around the user's app or job."""
