"""The monkeypatching primitives, which the simulator and its child processes share."""
