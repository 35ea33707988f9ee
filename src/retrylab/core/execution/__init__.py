"""The state of a run in progress: its schedule, its termination and its diagnostics."""
