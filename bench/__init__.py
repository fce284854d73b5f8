"""Measurements. `python -m bench` runs the comparisons; each other script says what it is for."""
