"""Render grading results as terminal, notebook, HTML and machine-readable reports."""
