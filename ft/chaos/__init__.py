"""A chaos trial: train once undisturbed, train again under random faults, and compare the bytes.

trial.py          Runs a trial and prints its result. Start reading here.
own_loop.py       Plans a trial of a user's command, which calls `ft.run`.
settings.py       The size and the save intervals of the job, and which faults they allow.
schedule.py       Draws the faults and their steps from a seed.
faults.py         Every kind of fault, and how to inject it.
local_cluster.py  Runs several launchers on this machine, and holds their ranks between steps.
outcome.py        Reads from the logs how the job recovered from a fault.
"""
