"""Tells a mixture's stream when its weights change, and the user how much data the run takes."""

import data
import ft
from configs import Config
from ft.session.elastic import BatchSchedule


def apply(
    stream: data.Stream | data.MixtureStream,
    cfg: Config,
    session: ft.Session,
    batches: BatchSchedule,
) -> None:
    """Prepare the coming steps, whose settings are `cfg`. Call this once, after the restore."""

    def taken_before(step: int) -> int:
        return batches.taken_before(step, session.step, stream.taken)

    expected = stream
    if isinstance(stream, data.MixtureStream):
        steps = [phase.step for phase in cfg.data.phases]
        begun = [step for step in steps if taken_before(step) <= stream.taken]
        # Under `per_rank` a phase begins after a number of sequences, which is known now. Otherwise
        # it begins with its step, and a loop may change its batch until then.
        expected = stream if cfg.elastic.batch == "per_rank" else stream.copy()
        for each in {stream, expected}:
            each.set_weights(stream.taken, cfg.data.weights_at(max(begun, default=0)))
        for step in steps[len(begun) :]:
            expected.set_weights(taken_before(step), cfg.data.weights_at(step))

    # While a change of settings is still to come, `cfg` does not show the whole run.
    if session.has_last_settings and session.group.rank == 0:
        epochs = expected.epochs(max(taken_before(cfg.train.steps + 1), stream.taken))
        session.run.log_event("data", epochs=epochs, tail=_held_out_tail(stream, cfg))


def begin_phase(stream: data.Stream | data.MixtureStream, cfg: Config, step: int) -> None:
    """If one of `data.phases` begins with `step`, give the stream its weights."""
    begins = any(phase.step == step for phase in cfg.data.phases)
    if begins and cfg.elastic.batch == "fixed" and isinstance(stream, data.MixtureStream):
        stream.set_weights(stream.taken, cfg.data.weights_at(step))


def _held_out_tail(stream: data.Stream | data.MixtureStream, cfg: Config) -> bool:
    """Whether the run validates only on the end of its text, which may differ from the rest."""
    is_shuffled_already = cfg.data.source == "torch"
    return cfg.eval.every > 0 and stream.holds_out_the_end and not is_shuffled_already
