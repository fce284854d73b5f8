"""Steps that go wrong without an error: loss spikes, ranks that miscalculate, and lost state.

guard        Tells whether data or hardware caused a spike, and decides what to skip.
detector     Tells a spike from ordinary noise in the loss and the gradient norm.
record       The file that is written for each spike, and the report on the data that is skipped.
audit        Checks a step now and then, and goes back if the check fails.
recompute    Computes each micro-batch of an audited step on a second rank.
state_watch  Hashes the state for an audit, to see that it has not changed.
repeats      Compares each step that is made again, and rehearses a restore.
first_times  Which earlier steps can be compared with the present ones.
unsaved      Finds copies of the weights that a loop keeps, and does not save.
causes       What the user is told when a run cannot repeat its bits.
not_finite   Goes back after a rank has refused to save a NaN or an infinity.
straggler    Compares the ranks' speeds.
config       The `spike.*` and `audit.*` keys.
"""
