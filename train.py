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
    """Make the steps and save the last. Return that step, and whether a stop was asked for."""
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

        # Clocks and signals differ between ranks. One that acted alone would hang the others.
        losses, (saving, stopping) = group.exchange(
            trainer.gradients.losses, micro_batches, checkpoints.due(step), bool(stop)
        )
        loss, grad_norm = statistics.fmean(losses), trainer.optimizer.grad_norm()
        if not math.isfinite(loss + grad_norm):  # before the update, so no checkpoint can hold it
            raise FloatingPointError(f"step {step} has loss {loss} and gradient norm {grad_norm}")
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

        last = stopping or step == steps[-1]
        if saving or last:
            checkpoints.save(step, trainer.state, required=last)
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
    checkpoints = ft.Checkpointer(cfg.checkpoint, generation, group, faults)

    step = checkpoints.find() or 0
    first = keys.stored_values(group.lead(run.first_config), keys.Kind.DECISION)
    generation.change_settings(group, first, keys.values(cfg, keys.Kind.DECISION), step + 1)
    # Once round, unless the checkpoint is older than a change of settings. The steps up to that
    # change must then be made as they were the first time.
    while True:
        settings = generation.timeline.settings(first, step + 1)
        until = generation.timeline.settings_hold_until(step + 1, cfg.train.steps)
        trainer = Trainer(keys.replace(cfg, settings), corpus, group)
        if step:
            checkpoints.restore(trainer.state)
        else:
            ft.initialise(trainer.model.named_parameters(), trainer.model.init_tensor, cfg.seed)
            if group.rank == 0:
                parameters = sum(p.numel() for p in trainer.model.parameters())
                run.log_event("initialise", step=0, parameters=parameters)
        step, stopped = train(trainer, range(step + 1, until + 1), run, checkpoints, faults, stop)
        if step == cfg.train.steps:
            break
        if stopped:
            group.lead(lambda: run.log_event("stop", step=step))  # noqa: B023
            return ft.Exit.STOPPED
        del trainer
        gc.collect()  # two models may not fit, and FSDP's hooks keep one alive in cycles

    if cfg.eval.sample_tokens:
        text = trainer.sample()
        group.lead(lambda: run.log_event("sample", step=step, text=text))
    group.lead(lambda: run.log_event("finish", step=step, digest=checkpoints.digest()))
    return ft.Exit.FINISHED


def launch(cfg: Config) -> ft.Exit:
    run, rank = ft.RunDir(cfg.run.dir), launcher.torchrun_rank()
    if rank is None:
        world_size = device.ranks(cfg.train.device, cfg.launch.nproc)
    else:
        world_size = int(os.environ["WORLD_SIZE"])
    host = not rank  # the launcher, or rank 0 in its place: it alone writes and shows the run
    with contextlib.ExitStack() as stack:
        if host:
            stack.enter_context(run.lock())
            stack.enter_context(console.show(run, cfg.train.steps))
        preflight.check_fixed_keys(cfg, run)
        corpus = data.prepare(cfg.data)
        preflight.check_corpus(cfg, run, corpus)
        if preflight.is_finished(cfg, run):
            if host:
                digest = run.events("finish")[-1]["digest"]
                print(f"{run.path} already finished at step {cfg.train.steps}, digest {digest}")
                wandb_mirror.catch_up(cfg.wandb, run)
            return ft.Exit.FINISHED
        if host:
            preflight.record_launch(cfg, run, corpus, world_size)
            launcher.preload(["train"])
            stack.enter_context(wandb_mirror.mirror(cfg.wandb, run))
        if rank is None:
            return ft.launch(cfg.launch, world_size, run, work, cfg, corpus)
        return work(cfg, corpus)


def main() -> int:
    status = command_line.run(launch)
    if launcher.torchrun_rank() is not None:
        launcher.exit_at_once(status)
    return status


if __name__ == "__main__":
    sys.exit(main())
