"""Starts the ranks, watches them, and reports how they ended. It is the one way in which a stage runs a model.

A stage calls `ranks.run_on_ranks` or `training.launch`. Both hand a `Workload` to a launcher, such as `local`.
Only `world.py`, through which the ranks talk to each other, imports torch as it loads.
"""
