"""Train a GPT: `python train.py [key=value ...]`. Repeating a command resumes its run.

Run directly, this file is the launcher, which starts `work` on every rank and starts it again
when a rank fails. Under `torchrun train.py` it is one of those ranks.
"""

import contextlib
import gc
import math
import os
import socket
import statistics
import sys
import time

import torch

import data
import ft
import gpt
from configs import Config, command_line, keys, preflight
from ft import console, device, launcher, wandb_mirror
from ft.checkpoint.memory import Memory


class Trainer:
    """One rank's model, optimizer and data, for a stretch of steps with the same settings."""

    def __init__(self, cfg: Config, corpus: data.Corpus, group: ft.Group) -> None:
        torch.set_num_threads(cfg.train.threads)
        self.cfg, self.corpus, self.group = cfg, corpus, group
        with torch.device("meta"):
            self.model = model = gpt.GPT(cfg.model, corpus.vocab_size)
        activations = model.activations_per_token() * cfg.train.micro_batch * cfg.model.block_size
        ft.shard(model, model.h, cfg.parallel, group, activations)
        ft.initialise(model.named_buffers(), model.init_tensor, cfg.seed)
        self.gradients = ft.Gradients(model, cfg.parallel, group)
        self.optimizer = ft.Optimizer(model, cfg.optim)
        self.stream = data.Stream(corpus, cfg.data, cfg.model.block_size, cfg.seed)
        self.state: ft.Parts = {"model": model, "optim": self.optimizer, "stream": self.stream}
        self.peak_flops = device.peak_flops(device.processor(group.device.type))

    def load(self, checkpoint: ft.Checkpoint, run: ft.RunDir) -> None:
        """Take the state from the checkpoint, or make that of step 0."""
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

    def evaluate(self) -> float:
        batches = self.stream.held_out(self.cfg.eval.sequences, self.cfg.train.micro_batch)
        with ft.inference(self.model):
            mine = []
            for number in self.group.share(len(batches)):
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

    def speed(self, seconds: float) -> dict[str, float]:
        rate = self.cfg.train.global_batch * self.cfg.model.block_size / seconds
        if not self.peak_flops:
            return {"tokens_per_s": rate}
        mfu = rate * self.model.flops_per_token() / (self.peak_flops * self.group.size)
        return {"tokens_per_s": rate, "mfu": mfu}


def train(
    trainer: Trainer,
    steps: range,
    run: ft.RunDir,
    checkpoints: ft.Checkpointer,
    faults: ft.Injector,
    stop: ft.StopRequest,
) -> tuple[int, bool]:
    """Make the steps. Return the last one made, and whether a stop was asked for."""
    cfg, group, stream = trainer.cfg, trainer.group, trainer.stream
    micro_batches = cfg.train.global_batch // cfg.train.micro_batch
    for step in steps:
        began = time.perf_counter()
        faults.reach("forward", step, trainer.model)
        for number in trainer.gradients.micro_batches(micro_batches):
            # The data and the dropout follow from the position alone, whichever rank we are.
            position = stream.position + number * cfg.train.micro_batch
            ft.seed_all(cfg.seed, "train", position)
            trainer.gradients.add(trainer.loss(stream.batch(position, cfg.train.micro_batch)))
            faults.reach("backward", step)
        stream.position += cfg.train.global_batch

        # The last snapshot was being copied meanwhile. It must be out before the update.
        votes = checkpoints.fence(step)
        # Clocks and signals differ between ranks. One that acted alone would hang the others.
        losses, (stopping, *votes) = group.exchange(
            trainer.gradients.losses, micro_batches, bool(stop), *votes
        )
        loss, grad_norm = statistics.fmean(losses), trainer.optimizer.grad_norm()
        if not math.isfinite(loss + grad_norm):  # before the update, so no checkpoint can hold it
            raise FloatingPointError(
                f"step {step} has loss {loss:.3g} and gradient norm {grad_norm:.3g}; "
                "if that repeats, try a lower optim.lr in a new run.dir"
            )
        lr = ft.learning_rate(cfg.optim, step, cfg.train.steps)
        trainer.optimizer.step(lr, grad_norm)
        faults.reach("update", step)

        row = {"loss": loss, "grad_norm": grad_norm, "lr": lr}
        row |= trainer.speed(time.perf_counter() - began)
        if cfg.eval.every and (step % cfg.eval.every == 0 or step == cfg.train.steps):
            row["val_loss"] = trainer.evaluate()
        if group.rank == 0:
            tokens = stream.position * cfg.model.block_size
            run.log_metrics(step=step, **row, tokens=tokens, world_size=group.size)

        checkpoints.save(step, votes)
        if stopping:
            return step, True
    return steps.stop - 1, False


def work(cfg: Config, corpus: data.Corpus) -> ft.Exit:
    """A rank's life: join the others, restore, train."""
    stop = ft.StopRequest()
    group = ft.Group.join(cfg.train.device, cfg.launch.timeout)
    run = ft.RunDir(cfg.run.dir)
    generation = ft.Generation.begin(run, group, cfg.launch.node or socket.gethostname())
    faults = ft.Injector(cfg.inject, run, group.rank)

    found = ft.find_checkpoint(cfg.checkpoint, generation, group)
    if found.step > cfg.train.steps:  # a snapshot can be ahead of what the launcher knew
        raise ft.InputError(
            f"train.steps={cfg.train.steps}, but {run.path} is at step {found.step}"
        )
    faults.reach("restore", found.step)
    first = keys.stored_values(group.lead(run.first_config), keys.Kind.DECISION)
    wanted = keys.values(cfg, keys.Kind.DECISION)
    generation.change_settings(group, first, wanted, found.step + 1)
    # Once round, unless the checkpoint is older than a change of settings. The steps up to that
    # change must then be made as they were the first time.
    while True:
        settings = generation.timeline.settings(first, found.step + 1)
        until = generation.timeline.settings_hold_until(found.step + 1, cfg.train.steps)
        if until < cfg.train.steps and group.rank == 0:
            earlier = ", ".join(f"{k}={v}" for k, v in settings.items() if v != wanted[k])
            run.warn(f"steps up to {until} keep their first settings: {earlier or 'no change'}")
        trainer = Trainer(keys.replace(cfg, settings), corpus, group)
        trainer.load(found, run)
        checkpoints = ft.Checkpointer(
            cfg.checkpoint, trainer.state, found, generation, group, faults
        )
        steps = range(found.step + 1, until + 1)
        step, stopped = train(trainer, steps, run, checkpoints, faults, stop)
        checkpoints.finish(step)
        if step == cfg.train.steps:
            break
        if stopped:
            group.lead(lambda: run.log_event("stop", step=step))  # noqa: B023
            return ft.Exit.STOPPED
        del trainer, checkpoints
        gc.collect()  # two models may not fit, and FSDP's hooks keep one alive in cycles
        found = ft.find_checkpoint(cfg.checkpoint, generation, group)

    if cfg.eval.sample_tokens:
        text = trainer.sample()
        group.lead(lambda: run.log_event("sample", step=step, text=text))
    group.lead(lambda: run.log_event("finish", step=step, digest=checkpoints.digest(step)))
    return ft.Exit.FINISHED


def launch(cfg: Config) -> ft.Exit:
    run, rank = ft.RunDir(cfg.run.dir), launcher.torchrun_rank()
    nodes = cfg.launch.node_range()[1]
    if rank is None:
        nproc = device.ranks(cfg.train.device, cfg.launch.nproc)
    elif nodes > 1:
        raise ft.InputError("launch.nnodes is for ftgpt's own launcher; give torchrun --nnodes")
    world_size = nproc * nodes if rank is None else int(os.environ["WORLD_SIZE"])
    host = not rank  # a launcher, or rank 0 in its place: it writes the run folder and shows it
    with contextlib.ExitStack() as stack:
        if host:
            stack.enter_context(run.lock(shared=nodes > 1))
            stack.enter_context(console.show(run, cfg.train.steps))
            launcher.preload(["train"])
        with launcher.roll_call(cfg.launch, run, keys.common_to_all_nodes(cfg), stack) as first:
            preflight.check_fixed_keys(cfg, run)
            corpus = data.prepare(cfg.data, outputs=[run.path])
            preflight.check_corpus(cfg, run, corpus, joining=not first)
            finished = preflight.is_finished(cfg, run)
            if host and first and not finished:
                preflight.record_launch(cfg, run, corpus, world_size)
        if finished:
            if host:
                digest = run.events("finish")[-1]["digest"]
                print(f"{run.path} already finished at step {cfg.train.steps}, digest {digest}")
                Memory(cfg.checkpoint, run).remove()  # this node may have missed the end
                wandb_mirror.catch_up(cfg.wandb, run)
            return ft.Exit.FINISHED
        if host:
            stack.enter_context(wandb_mirror.mirror(cfg.wandb, run))
        if rank is None:
            return ft.launch(cfg.launch, nproc, run, work, cfg, corpus)
        return work(cfg, corpus)


def main() -> int:
    if launcher.torchrun_rank() is not None:
        launcher.exit_at_once(lambda: command_line.run(launch))
    return command_line.run(launch)


if __name__ == "__main__":
    sys.exit(main())
