"""Train a GPT: `python train.py [key=value ...]`. Repeating a command resumes its run.

Run directly, this file is the launcher, which starts `work` on every rank and starts it again
when a rank fails. Under `torchrun train.py` it is one of those ranks.
"""

import gc
import math
import statistics
import sys
import time

import torch

import data
import ft
import gpt
from configs import Config, command_line, keys, preflight, startup
from ft import device, elastic, launcher, pulse


class Trainer:
    """One rank's model, optimizer and data, for a stretch of steps with the same settings."""

    def __init__(self, cfg: Config, corpus: data.Corpus, group: ft.Group, run: ft.RunDir) -> None:
        torch.set_num_threads(cfg.train.threads)
        self.cfg, self.corpus, self.group, self.run = cfg, corpus, group, run
        with torch.device("meta"):
            self.model = model = gpt.GPT(cfg.model, corpus.vocab_size)
        activations = model.activations_per_token() * cfg.train.micro_batch * cfg.model.block_size
        ft.shard(model, model.h, cfg.parallel, group, activations)
        ft.initialise(model.named_buffers(), model.init_tensor, cfg.seed)
        self.gradients = ft.Gradients(model, cfg.parallel, group)
        self.optimizer = ft.Optimizer(model, cfg.optim)
        self.stream = data.Stream(corpus, cfg.data, cfg.model.block_size, cfg.seed)
        self.state: ft.Parts = {"model": model, "optim": self.optimizer, "stream": self.stream}
        self.stragglers = ft.Stragglers(cfg.watchdog, model, group, run)
        self.peak_flops = device.peak_flops(device.processor(group.device.type))

    def load(self, checkpoint: ft.Checkpoint) -> None:
        """Take the state from the checkpoint, or make that of step 0."""
        run = self.run
        if checkpoint.step:
            checkpoint.load(self.state, self.group)
        elif self.cfg.run.init_from:
            ft.load_weights(self.model, group=self.group, **run.environment()["init_from"])
        else:
            ft.initialise(self.model.named_parameters(), self.model.init_tensor, self.cfg.seed)
        if self.group.rank == 0 and checkpoint.step:
            run.log_event("restore", step=checkpoint.step, source=checkpoint.source)
        elif self.group.rank == 0:
            parameters = sum(p.numel() for p in self.model.parameters())
            source = run.environment().get("init_from")
            run.log_event("initialise", step=0, parameters=parameters, init_from=source)

    def loss(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return self.model(*(tokens.to(self.group.device) for tokens in batch))

    def accumulate(self, step: int, micro_batches: int, faults: ft.Injector) -> None:
        """Sum the gradients of the stream's next micro-batches."""
        stream, size = self.stream, self.cfg.train.micro_batch
        with self.stragglers.timing(step):
            faults.reach("forward", step, self.model)
            for number in self.gradients.micro_batches(micro_batches):
                # The data and the dropout follow from the position alone, whichever rank we are.
                position = stream.position + number * size
                ft.seed_all(self.cfg.seed, "train", position)
                with pulse.during("data"):
                    batch = stream.batch(position, size)
                loss = self.loss(batch)
                with self.stragglers.paused():
                    self.gradients.add(loss)
                faults.reach("backward", step)
        stream.position += micro_batches * size

    @pulse.during("evaluation")
    def evaluate(self) -> float:
        batches = self.stream.held_out(self.cfg.eval.sequences, self.cfg.train.micro_batch)
        with ft.inference(self.model):
            mine = []
            for number in self.group.share(len(batches)):
                pulse.tick()
                ft.seed_all(self.cfg.seed, "eval", number)
                mine.append(self.loss(batches[number]))
        losses, _ = self.group.exchange(mine, len(batches))
        return statistics.fmean(losses, weights=[len(inputs) for inputs, _ in batches])

    def sample(self) -> str:
        """Every rank draws the same text, because each holds a part of the weights."""
        prompt = torch.from_numpy(self.corpus.read(0, 1)).to(self.group.device)
        ft.seed_all(self.cfg.seed, "sample")
        with ft.inference(self.model):
            tokens = gpt.generate(
                self.model,
                prompt,
                self.cfg.eval.sample_tokens,
                block_size=self.cfg.model.block_size,
                vocab_size=self.corpus.vocab_size,
            )
        return self.corpus.tokenizer().decode(prompt.tolist() + tokens)

    def speed(self, micro_batches: int, seconds: float) -> dict[str, float]:
        rate = micro_batches * self.cfg.train.micro_batch * self.cfg.model.block_size / seconds
        if not self.peak_flops:
            return {"tokens_per_s": rate}
        mfu = rate * self.model.flops_per_token() / (self.peak_flops * self.group.size)
        return {"tokens_per_s": rate, "mfu": mfu}


def train(
    trainer: Trainer,
    steps: range,
    plan: elastic.Plan,
    generation: ft.Generation,
    checkpoints: ft.Checkpointer,
    faults: ft.Injector,
    stop: ft.StopRequest,
) -> tuple[int, bool]:
    """Make the steps. Return the last one made, and whether some rank asked to halt."""
    cfg, group, stream = trainer.cfg, trainer.group, trainer.stream
    last = plan.last_step(steps.start - 1, stream.position)
    for step in steps:
        pulse.enter("compile" if step == steps.start else "step", step)
        began, micro_batches = time.perf_counter(), plan.micro_batches(stream.position)
        trainer.accumulate(step, micro_batches, faults)

        # The last snapshot was being copied meanwhile. It must be out before the update.
        votes = checkpoints.fence(step)
        # Clocks and signals differ between ranks. One that acted alone would hang the others.
        losses, (halting, *votes) = group.exchange(
            trainer.gradients.losses, micro_batches, bool(stop), *votes
        )
        loss, grad_norm = statistics.fmean(losses), trainer.optimizer.grad_norm()
        if not math.isfinite(loss + grad_norm):  # before the update, so no checkpoint can hold it
            raise FloatingPointError(
                f"step {step} has loss {loss:.3g} and gradient norm {grad_norm:.3g}; "
                "if that repeats, try a lower optim.lr in a new run.dir"
            )
        lr = ft.learning_rate(cfg.optim, plan.progress(step, stream.position), cfg.train.steps)
        lr *= plan.lr_factor(step)
        trainer.optimizer.step(lr, grad_norm)
        faults.reach("update", step)

        row = {"step": step, "loss": loss, "grad_norm": grad_norm, "lr": lr}
        row |= trainer.speed(micro_batches, time.perf_counter() - began)
        if cfg.eval.every and (step % cfg.eval.every == 0 or step == last):
            row["val_loss"] = trainer.evaluate()
        if group.rank == 0:
            generation.check()  # a rank that wakes from a freeze must not overwrite its heir's row
            row |= {"tokens": stream.position * cfg.model.block_size, "last_step": last}
            generation.run.log_metrics(**row, world_size=group.size)

        checkpoints.save(step, votes)
        if halting:
            return step, True
    return steps.stop - 1, False


def work(cfg: Config, corpus: data.Corpus, deadline: float) -> ft.Exit:
    """A rank's life: join the others, restore, train."""
    stop = ft.StopRequest(deadline)
    group, run = ft.Group.join(cfg.train.device, cfg.launch.node), ft.RunDir(cfg.run.dir)
    generation = ft.Generation.begin(run, group)
    faults, timeline = ft.Injector(cfg.inject, run, group.rank), generation.timeline

    pulse.enter("restore")
    found = ft.find_checkpoint(cfg.checkpoint, generation, group)
    # A snapshot can be ahead of what the launcher knew.
    group.lead(lambda: preflight.check_length(cfg, run, found.step))
    faults.reach("restore", found.step)
    first = keys.stored_values(group.lead(run.first_config), keys.Kind.DECISION)
    wanted = keys.values(cfg, keys.Kind.DECISION)
    # Ranks that were started only to save a snapshot make no step, and decide nothing.
    if not (halting := any(group.gather(bool(stop)))):
        elastic.settle_in(cfg.elastic, generation, group, first, wanted, found.step)
    # Once round, unless the checkpoint is older than a decision. The steps up to that decision
    # must then be made as they were the first time.
    while True:
        then = keys.replace(cfg, timeline.settings(first, found.step + 1))
        trainer = Trainer(then, corpus, group, run)
        trainer.load(found)
        checkpoints = ft.Checkpointer(
            cfg.checkpoint, trainer.state, found, generation, group, faults
        )
        sizes = then.train.steps, then.train.global_batch, then.train.micro_batch
        plan = elastic.Plan(then.elastic, timeline.resizes(found.step + 1), *sizes)
        step, last = found.step, plan.last_step(found.step, trainer.stream.position)
        until = timeline.unchanged_until(step + 1)
        if not halting:
            if group.rank == 0 and (earlier := keys.differences(then, cfg)):
                run.warn(f"steps up to {until} keep their first settings: {earlier}")
            steps = range(step + 1, (until or last) + 1)
            step, halting = train(trainer, steps, plan, generation, checkpoints, faults, stop)
        if step == last and then == cfg and not until:
            break
        if halting:
            return checkpoints.halt(step, stop.leaving)
        checkpoints.finish(step)
        pulse.enter("restore")
        del trainer, checkpoints
        gc.collect()  # two models may not fit, and FSDP's hooks keep one alive in cycles
        found = ft.find_checkpoint(cfg.checkpoint, generation, group)

    checkpoints.finish(step)
    pulse.enter("finish")
    if cfg.eval.sample_tokens:
        text = trainer.sample()
        group.lead(lambda: run.log_event("sample", step=step, text=text))
    group.lead(lambda: run.log_event("finish", step=step, digest=checkpoints.digest(step)))
    return ft.Exit.FINISHED


def main() -> int:
    def start() -> int:
        return command_line.run(lambda cfg: startup.start(cfg, work))

    return start() if launcher.torchrun_rank() is None else launcher.exit_at_once(start)


if __name__ == "__main__":
    sys.exit(main())
