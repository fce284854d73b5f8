"""Goodput: the share of wall time that goes into steps which the model keeps.

report/    Measures it for a run, from the run's logs (`ftgpt report`).
planner/   Forecasts it for a job, and finds the best checkpoint intervals (`ftgpt plan`).
"""
