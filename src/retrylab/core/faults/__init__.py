"""Fault plans, and the injector that applies a plan to a run."""
