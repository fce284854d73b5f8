"""Steps that go wrong without an error: loss spikes, and ranks that miscalculate.

guard         Tells whether data or hardware caused a spike, and decides what to skip. Start here.
detector      Tells a spike from ordinary noise in the loss and the gradient norm.
record        The file that is written for each spike, and the report on the data that is skipped.
audit         Checks a step now and then, and goes back if the check fails.
recompute     Computes each micro-batch of an audited step on a second rank.
audit_record  The file that says how far the run has passed its audits.
not_finite    Goes back after a rank has refused to save a NaN or an infinity.
straggler     Compares the ranks' speeds.
config        The `spike.*` and `audit.*` keys.
"""
