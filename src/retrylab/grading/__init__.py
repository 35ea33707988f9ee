"""Load learners' answers, run the checks on them, and report the grades."""
