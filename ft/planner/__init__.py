"""Forecasts the goodput of a job, and finds its best checkpoint intervals.

scenario.py   Describes a job's failures and save costs, from its hardware or from a run's logs.
presets.py    The figures of known jobs, which are the defaults of `ftgpt plan`.
goodput.py    Computes a scenario's goodput in two ways: by formula and by simulation.
traffic.py    Compares what the gradient sums send between the nodes.
output.py     Shows the results as a table and as a plot.
"""
