"""A chaos trial: train once undisturbed, train again under random faults, and compare the bytes.

trial            Runs a trial and prints its result. Start reading here.
own_loop         Plans a trial of a user's command, which calls `ft.run`.
settings         The size and the save intervals of the job, and which faults they allow.
schedule         Draws the faults and their steps from a seed.
faults           Every kind of fault, and how to inject it.
file_faults      Those that strike the checkpoints' files.
launcher_faults  Those that strike the launcher itself.
local_cluster    Runs several launchers on this machine, and holds their ranks between steps.
outcome          Reads from the logs how the job recovered from a fault.
"""
