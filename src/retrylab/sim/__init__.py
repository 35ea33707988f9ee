"""The virtual runtime: one deterministic event loop that runs in virtual time."""
