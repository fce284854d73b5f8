"""The order in which a training loop must call its session.

A call that is left out would rarely fail by itself. It would let a NaN into a checkpoint, or change
a weight while a snapshot reads it. So any call out of order ends the run, and names the right one.
"""

from enum import StrEnum

from ft.base.errors import InputError


class Call(StrEnum):
    SHARD = "session.shard()"
    RESTORE = "session.restore()"
    STEPS = "session.steps()"
    NEXT_STEP = "the next turn of the loop over session.steps()"
    MICRO_BATCHES = "step.micro_batches()"
    NEXT_MICRO_BATCH = "the next turn of the loop over step.micro_batches()"
    BACKWARD = "step.backward()"
    SYNCHRONIZE = "step.synchronize()"
    ROLL_BACK = "session.roll_back()"
    LOG = "step.log()"
    CHECKPOINT = "session.checkpoint()"
    SAVE_AND_STOP = "session.save_and_stop()"
    FINISH = "session.finish()"
    RETURN = "the return from the training function"


_REASONS = {
    Call.BACKWARD: "Call it once for each micro-batch, in place of `loss.backward()`",
    Call.NEXT_STEP: "A loop cannot end early, because a restart would go on past that step",
    Call.ROLL_BACK: "Add `if step.is_spike: return session.roll_back()`",
    Call.SAVE_AND_STOP: "Add `if step.stop_requested: return session.save_and_stop()`",
}
_BETWEEN_STEPS = (Call.LOG, Call.CHECKPOINT, Call.NEXT_STEP, Call.SAVE_AND_STOP, Call.FINISH)


class CallOrder:
    def __init__(self) -> None:
        self._expected = Call.SHARD

    def advance(self, call: Call, then: Call) -> None:
        """Check that `call` is the one that is due, and expect `then` next."""
        self.check(call)
        self._expected = then

    def check(self, call: Call, made: str | None = None) -> None:
        """Check that `call` is due. `made` names an optional call that belongs just before it."""
        if call is not self._expected:
            raise self._error(made or call)

    def check_between_steps(self, made: str) -> None:
        if self._expected not in _BETWEEN_STEPS:
            raise self._error(made)

    def _error(self, made: str) -> InputError:
        message = f"{made} is out of order: {self._expected} must come next"
        reason = _REASONS.get(self._expected)
        return InputError(f"{message}. {reason}" if reason else message)
