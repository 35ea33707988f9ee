"""Record each file change of a process as a step, and restore the files after the run.

`interception` runs in each process. `steps` and `journal` run in the parent.
"""
