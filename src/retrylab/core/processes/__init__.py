"""Services, jobs, their supervision, and the interface that a runtime implements for them."""
