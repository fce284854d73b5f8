"""What the user is told when a run cannot repeat its bits: the likely cause, and the fix."""

from collections.abc import Sequence

_DATA = "Choose the data by step.position, and read a DataLoader through session.batches(loader)"
_BODY = "An audit runs the body of the loop over step.micro_batches twice"


def incomplete_restore(restored: int, step: int, is_young: bool) -> str:
    """After a restore of step `restored`, `step` gave other bits, though its ranks were sound."""
    likely = (
        "So it depends on state that is not saved, or that changes after session.checkpoint(): a "
        "counter, a scheduler, a random generator of its own, a DataLoader's iterator, a global "
        f"variable, or a module's attribute, as after model.eval(). {_DATA}"
    )
    then = "" if is_young else ". The checkpoints so far lack that state, so start a new run"
    return (
        f"this loop cannot resume exactly: after a restore of step {restored}, step {step} has "
        f"another loss or gradient norm. {likely}. Give session.restore() all that one step leaves "
        f"for the next, or compute it from step.number{then}"
    )


def unsaved_copy() -> str:
    return (
        "this loop cannot resume exactly: it keeps a copy of a weight, such as an average, that a "
        "restore does not bring back. Make the copies before session.restore(), and give it a dict "
        "of them in the state"
    )


def other_loss_each_time(micro_batch: int) -> str:
    return (
        f"this loop cannot repeat its bits: on every rank, micro-batch {micro_batch} gets another "
        "loss each time. The likely cause is an iterator, such as a DataLoader's, or a random "
        f"generator of its own. {_DATA}. Draw random numbers from the global generators"
    )


def body_changes_state() -> str:
    return (
        f"the loop over micro-batches changes the saved state. {_BODY}, so that body must have no "
        "side effects. Change the state after step.synchronize()"
    )


def body_fails_twice(how: str) -> str:
    return f"{how}. {_BODY}, so that body must have no side effects, such as using up a list"


def state_changes_between_steps() -> str:
    return (
        "the weights or other sharded state changed outside an update, on every rank. Change them "
        "only between step.synchronize() and session.checkpoint(), and not in session.evaluate()"
    )


def no_rank_stands_out(step: int, finding: str) -> str:
    return (
        f"this run cannot repeat its bits: the audit of step {step} has failed again on new "
        f"workers, and no rank stands out. This time, {finding}. The likely cause is a kernel that "
        "is not deterministic, or a loop that depends on the rank. If it passes on other machines, "
        "one of these is failing"
    )


def audits_keep_failing(culprits: Sequence[str | None], finding: str) -> str:
    summary = f"{len(culprits)} audits have failed, in spite of restarts. The last time, {finding}"
    if len(set(culprits)) == 1 and culprits[0]:
        return f"{summary}. The culprit was always {culprits[0]}: resume without that machine"
    return f"{summary}. Machines are failing, or the model is not deterministic: resume on others"
