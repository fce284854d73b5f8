"""Tools that cause faults on purpose, to test the recovery from them.

inject.py     Faults that a rank causes in itself, at an exact point of an exact step.
step_gate.py  A file with which a test holds the ranks before a step, and gives them faults.
chaos/        A chaos trial: many random faults, and then a comparison with an undisturbed run.
"""
