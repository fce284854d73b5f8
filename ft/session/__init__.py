"""What a training function works with, on each rank. Read `session` and `step` first.

session        One call of the training function: from a restore to a rollback, stop or finish.
step           What the function calls within a step.
step_means     The step's loss and metrics, from those of its micro-batches.
stretch        Which steps a session makes, and with which settings.
sharded_model  The model, and what keeps ordinary code meaning the same once it is sharded.
batches        A `DataLoader` as a function of the position. `prefetch` runs its workers.
standby        What a waiting worker runs, so that a restart need not compile.
rank           What a worker keeps from one call to the next.
options        The settings that `ft` itself reads.
elastic        The batch and the learning rate after a resize.
metrics        The row that is logged for each step.
profiler       Traces some steps.
provenance     The software, processor and code that the run uses.
injector       Fires injected faults, and holds the ranks at the `step_gate` of a test.
"""
