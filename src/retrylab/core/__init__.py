"""The model of a run that the simulator and live mode share: faults, processes, traces, results."""
