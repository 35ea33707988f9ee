"""The parent's side of the processes that are started from import strings."""
