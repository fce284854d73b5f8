"""The files that a run keeps in its folder, other than its checkpoints.

run_dir       The folder itself: its first config, and the metrics and event logs.
run_lock      The lock that keeps two jobs out of one folder.
presence      Which launchers are alive, also where `flock` is local to a node.
file_system   Trying what a folder must be able to do.
landmark      Writing nothing where the run folder has gone away.
history       Which settings, batch and data hold at each step. Start here.
decisions     Reads the decision log into a history.
stages        The changes of settings that are planned for later steps.
audit_record  How far the run has passed its audits.
fingerprints  What each recent step gave, to compare with if that step is made again.
scores        The results of benchmarks on the run's checkpoints.
generations   The fencing token that lets only the newest group of ranks write to the run.
claims        The file that each generation leaves. The newest says how far the run has got.
upgrade       What earlier releases did not record.
place         Tells a run folder from its copies.
events        The table of the events, with their fields.
metric_rows   Which rows of the metrics count.
key_events    The few events that a restart needs, and the index that finds them in a long log.
settings      The settings over time: the first config, and what the decisions changed.
wandb_config  The `wandb.*` keys.
polling       How often a launcher reads the logs.
jsonl         Appending to and reading a log whose writers may be killed at any moment.
backlog       Rows of the metrics and events that wait for a full or absent disk.
"""
