"""Run the checks against an answer, within time and memory limits."""
