"""Train a GPT: `python train.py [key=value ...]`. Repeating a command resumes its run.

`Trainer` builds one rank's model, optimizer and data, and `train` is the loop. `main` starts the
launcher, which calls `train` on every rank, and calls it again after each failure or rollback.
"""

import sys
from typing import Any

import torch
from torch import Tensor

import data
import ft
import gpt
from configs import Config, keys
from ft.launcher.local import fork_server
from ft.launcher.local.worker import exit_at_once, torchrun_rank
from ft.parallel import device
from ft.session import elastic
from ft.session.provenance import Code
from ftgpt import command_line, corpora, data_plan, init_from, startup

# The run warns if it resumes with other versions of these files.
CODE = Code(__file__, "configs", "data", "ft", "ftgpt", "gpt")


def build_model(session: ft.Session | ft.Standby, cfg: Config, corpus: corpora.Data) -> gpt.Model:
    with torch.device("meta"):  # with no memory yet, so that no rank holds the whole model
        model = cfg.model.build(corpus.vocab_size)
    model.z_loss_weight = cfg.train.z_loss
    if cfg.model.document_mask:
        tokenizer = corpus.tokenizer()
        model.set_end_of_text(tokenizer.end_of_text, tokenizer.begin_of_text)
    if cfg.parallel.fuses_loss(session.group.device):
        model.fuse_loss(device.compile_repeatably)

    per_token = model.activations_per_token() + model.loss_activations_per_token(corpus.vocab_size)
    activations = per_token * cfg.train.micro_batch * cfg.model.block_size
    session.shard(model, model.blocks(), model.init_tensor, activations)
    return model


def build_optimizer(model: gpt.Model, cfg: Config) -> ft.Optimizer:
    return ft.Optimizer(model, cfg.optim, model.blocks(), model.experts())


class Trainer:
    """One rank's model, optimizer and data, restored from the newest checkpoint."""

    def __init__(self, session: ft.Session, cfg: Config, corpus: corpora.Data) -> None:
        # Steps that are repeated after a failure use the settings that they had the first time.
        cfg = keys.replace(cfg, session.settings)
        self.cfg = cfg
        self.session = session
        self.corpus = corpus

        self.model = build_model(session, cfg, corpus)
        self.optimizer = build_optimizer(self.model, cfg)
        if cfg.run.init_from and session.step == 0:
            kept = self.optimizer if cfg.run.keep_optimizer else None
            init_from.load(self.model, session.run.environment()["init_from"], session.group, kept)
        self.stream = data.stream_of(corpus, cfg.data, cfg.model.block_size, cfg.seed)
        self.stream.noise = session.decision_log.ranges("noise")  # an injected bad_batch, if any

        # Whatever is in here is saved, restored and rolled back together. Add your own state here.
        self.state: dict[str, Any] = {"model": self.model, "optim": self.optimizer}
        session.restore(self.state, self.stream)

        self.batches = elastic.BatchSchedule(
            cfg.elastic,
            session.decision_log.resizes(session.step + 1),
            cfg.train.steps,
            cfg.train.global_batch,
            cfg.train.micro_batch,
        )
        self.first_step = session.step + 1
        self.last_step = self.batches.last_step(session.step, self.stream.taken)
        data_plan.apply(self.stream, cfg, session, self.batches)

    def loss(self, batch: data.Batch) -> Tensor:
        return self.model.loss_of(*map(self.session.to_device, batch))

    def expects_other_loss(self, step: int, sequences: int) -> bool:
        """Whether the loss may rightly change in `step`, as the data or the settings do."""
        is_new = step == self.first_step and keys.may_change_the_loss(self.session.changed_settings)
        return is_new or self.stream.shifts_within(sequences)

    def learning_rate(self, step: int) -> float:
        progress = self.batches.progress(step, self.stream.taken)
        scheduled = ft.learning_rate(self.cfg.optim, progress, self.cfg.train.steps)
        return scheduled * self.batches.lr_factor(step)

    def is_evaluation_due(self, step: int) -> bool:
        every = self.cfg.eval.every
        return every > 0 and (step % every == 0 or step == self.last_step)

    def evaluate(self) -> dict[str, float]:
        """`val_loss`, the mean loss on the held-out tokens. A mixture adds each source's own."""
        held_out = self.stream.validation(self.cfg.eval.sequences, self.cfg.train.micro_batch)
        losses = self.session.evaluate(len(held_out), lambda n: self.loss(held_out.batch(n)))
        return held_out.metrics(losses)

    def log_sample(self) -> None:
        """Log some generated text. Every rank must take part, as each has a part of the weights."""
        prompt = torch.from_numpy(self.corpus.read(0, 1))
        ft.seed_all(self.cfg.seed, "sample")
        tokens = gpt.generate(
            self.model,
            self.session.to_device(prompt),
            self.cfg.eval.sample_tokens,
            block_size=self.cfg.model.block_size,
            vocab_size=self.corpus.vocab_size,
        )
        if self.session.group.rank == 0:
            text = self.corpus.tokenizer().decode(prompt.tolist() + tokens)
            self.session.run.log_event("sample", step=self.session.step, text=text)


def train(session: ft.Session, cfg: Config, corpus: corpora.Data) -> ft.Exit:
    """Runs on every rank, and again after each failure or rollback."""
    trainer = Trainer(session, cfg, corpus)
    stream = trainer.stream
    micro_batch = trainer.cfg.train.micro_batch

    for step in session.steps(trainer.last_step, trainer.model.flops_per_token(corpus.vocab_size)):
        count = trainer.batches.micro_batches(stream.taken)
        data_plan.begin_phase(stream, trainer.cfg, step.number)
        if trainer.expects_other_loss(step.number, count * micro_batch):
            step.reset_spike_detector()
        has_masks = stream.has_masks_within(count * micro_batch)

        # The data and the dropout follow from `step.position` alone, whichever rank this is.
        for _ in step.micro_batches(count, micro_batch):
            with step.reading_data():
                batch = stream.batch(step.position, micro_batch)
            tokens = data.count_targets(batch) if has_masks else None
            step.backward(trainer.loss(batch), tokens, trainer.model.metrics)

        step.synchronize()  # now all ranks know step.loss and step.grad_norm
        if step.is_spike:
            return session.roll_back()

        lr = trainer.learning_rate(step.number)
        trainer.optimizer.step(lr, step.grad_norm)  # it clips the gradients too

        metrics = {"lr": lr} | stream.metrics(step.number, trainer.last_step)
        if trainer.is_evaluation_due(step.number):
            metrics |= trainer.evaluate()
        step.log(**metrics)

        session.checkpoint()  # starts the saves that are due, and does not wait for them
        if step.stop_requested:
            return session.save_and_stop()

    if session.is_complete and trainer.cfg.eval.sample_tokens:
        with session.finishing():
            trainer.log_sample()
    return session.finish()


def warm_up(standby: ft.Standby, cfg: Config, corpus: corpora.Data) -> None:
    """Runs in each standby before it is needed, so that the first step need not compile."""
    model = build_model(standby, cfg, corpus)  # `standby.shard` keeps only two of the blocks
    optimizer = build_optimizer(model, cfg)
    zeros = torch.zeros(cfg.train.micro_batch, cfg.model.block_size, dtype=torch.int64)
    batch = [zeros.clone() for _ in range(3 if corpus.is_packed else 2)]
    model.loss_of(*map(standby.to_device, batch)).backward()
    optimizer.step(cfg.optim.lr, grad_norm=1.0)


def main() -> int:
    def start() -> int:
        return command_line.run(lambda request: startup.start(request, train))

    if torchrun_rank() is not None:
        exit_at_once(start)
    fork_server.fork_now()  # workers are forked from a copy of this process, which has torch
    return start()


if __name__ == "__main__":
    sys.exit(fork_server.run_as_module(__file__).main())
