"""From `ft.run` to running ranks. Read `entry` first.

own_loop       `ft.run` and its arguments.
entry          The launcher's start, and a worker's whole life.
run_spec       What an application can add to a launch's checks and records.
config_checks  The values that the config keys may have.
node_checks    Whether this node has the job's device, and a compiler for it.
preflight      What the first launcher checks and records in the run folder.
console        Shows a run's progress and events. `event_text` has its words.
on_event       Runs the user's command for each incident, milestone and end.
wandb_mirror   A process that copies the metrics to Weights & Biases. `wandb_rows` makes its rows.
branch         Makes a new run from one step of another.
"""
