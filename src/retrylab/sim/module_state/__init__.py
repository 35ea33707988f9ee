"""Detect module-level state that one process writes and another process can read.

A process given as a function shares its module with every other process and schedule, which a real
process would not. `monitor` ends such a run with no verdict, and never modifies a variable.
"""
