"""`ftgpt replay`: make a run's steps again, from its config and decisions, and compare the bits."""

import argparse
import dataclasses
import gc
import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import data
import ft
import train
from configs import Config, command_line, preflight
from ft import console, device, environment, jsonl, launcher
from ft.checkpoint.storage import Storage
from ft.timeline import Timeline

COMPARED = ("loss", "grad_norm", "lr", "tokens")


def recorded_steps(run: ft.RunDir) -> dict[int, jsonl.Row]:
    """Without those that a decision has undone, and that a live or killed run has yet to redo."""
    decisions, steps = Timeline.read(run).decisions, {}
    for step, row in run.steps().items():
        made = row.get("generation", math.inf), row["time"]
        later = [d for d in decisions if (d["generation"], d["time"]) > made]
        if any(decision["step"] <= step for decision in later):
            break
        steps[step] = row
    return steps


def rerun(cfg: Config, corpus: data.Corpus, original: ft.RunDir, first: int, last: int) -> ft.Exit:
    """On each rank. `cfg` leads to a scratch folder, which has a copy of the run's decisions."""
    group, run = ft.Group.join(cfg.train.device), ft.RunDir(cfg.run.dir)
    generation = ft.Generation.begin(run, group)
    if triage := generation.timeline.open_triage():  # it is the run's own to finish
        generation.decide(group, kind="discard", step=last + 1, spike=triage["spike"])
    theirs = dataclasses.replace(cfg.checkpoint, dir=Storage.last_used_by(original).root)
    found = ft.Checkpoint()
    if first > 1:
        found = ft.find_checkpoint(theirs, generation, group, at_most=first - 1)
    record = recorded_steps(original) if group.rank == 0 else {}
    log = jsonl.Follower(run.metrics_file)

    def compare_step() -> None:
        row = log.read()[-1]
        if not (expected := record.get(step := row["step"])):
            raise ft.Fatal(f"step {step} is missing from {original.metrics_file}")
        for key in COMPARED:
            if row[key] != (was := expected.get(key)):
                raise ft.Fatal(f"step {step} differs: {key} is {row[key]}, and was {was}")

    faults, stop = ft.Injector(cfg.inject, run, group.rank), ft.StopRequest()
    while True:
        trainer = train.Trainer(cfg, corpus, generation, group, faults, found)
        for step in range(found.step + 1, min(trainer.until, last) + 1):
            try:
                if train.train(trainer, range(step, step + 1), stop) is train.End.HALT:
                    return ft.Exit.STOPPED
            except FloatingPointError as error:
                raise ft.Fatal(f"step {step} differs: {error}") from error
            if step >= first:
                group.lead(compare_step)
        if trainer.step == found.step:
            raise ft.Fatal(f"step {found.step + 1} differs: by its settings the run ends before it")
        trainer.checkpoints.finish(trainer.step)
        if trainer.step == last:
            break
        del trainer
        gc.collect()
        found = ft.find_checkpoint(cfg.checkpoint, generation, group)

    def compare_states() -> None:
        was = _final_digest(original, last)
        if was and (digest := trainer.checkpoints.digest(last)) != was:
            raise ft.Fatal(f"step {last} differs: its state has digest {digest}, and had {was}")

    group.lead(compare_states)
    return ft.Exit.FINISHED


def replay(run: ft.RunDir, first: int, last: int | None, nproc: int) -> int:
    cfg, steps = command_line.stored(run), recorded_steps(run)
    reached = max(steps, default=0)
    last = reached if last is None else last
    if not 1 <= first <= last <= reached:
        raise ft.InputError(f"{run.path} has steps 1 to {reached}, so not {first} to {last}")
    nproc = device.ranks(cfg.train.device, nproc)
    corpus = _corpus(cfg, run)
    for caveat in _caveats(cfg, run, {row["world_size"] for row in steps.values()} - {nproc}):
        print(f"warning: {caveat}, so the bits may differ")
    with tempfile.TemporaryDirectory(prefix="ftgpt-replay-") as folder:
        scratch = _copy_of(run, Path(folder))
        cfg = _quietened(cfg, run, scratch)
        launcher.preload(["train"])
        with scratch.lock(), console.show(scratch):
            patient = ft.WatchdogConfig(timeout=cfg.watchdog.first_timeout)
            args = cfg, corpus, run, first, last
            if status := ft.launch(cfg.launch, nproc, scratch, rerun, *args, watchdog=patient):
                return status
    also = ", and so did the final state" if _final_digest(run, last) else ""
    print(f"every step from {first} to {last} matched{also}")
    return 0


def _final_digest(run: ft.RunDir, step: int) -> str | None:
    return next((row["digest"] for row in run.events("finish")[-1:] if row["step"] == step), None)


def _corpus(cfg: Config, run: ft.RunDir) -> data.Corpus:
    """The prepared tokens if they are still there, since the text's path may be a relative one."""
    folder = run.environment()["data"]["folder"]
    prepared = data.DataConfig(source="tokens", path=folder)
    corpus = data.prepare(prepared if Path(folder).is_dir() else cfg.data, outputs=[run.path])
    preflight.check_corpus(cfg, run, corpus, joining=True)
    return corpus


def _caveats(cfg: Config, run: ft.RunDir, other_sizes: set[int]) -> Iterator[str]:
    stacks = [row["stack"] for row in (run.environment(), *run.events("stack_changed"))]
    if any(stack != environment.describe(cfg.train.device)["stack"] for stack in stacks):
        yield "the run had other software or another processor"
    settings = json.dumps([row.get("settings") for row in Timeline.read(run).decisions])
    if other_sizes and (cfg.parallel.reduce == "native" or '"native"' in settings):
        yield f"the run had parallel.reduce=native on {max(other_sizes)} ranks (see --nproc)"


def _copy_of(run: ft.RunDir, folder: Path) -> ft.RunDir:
    # The claims first: a live run may add decisions meanwhile, but must not seem to have lost any.
    shutil.copytree(run.path / "generations", folder / "generations")
    for file in run.config_file, run.environment_file, run.decisions_file:
        shutil.copy(file, folder)
    return ft.RunDir(folder)


def _quietened(cfg: Config, run: ft.RunDir, scratch: ft.RunDir) -> Config:
    """Without all that cannot change the bits. A bad batch is part of the data, so it stays."""
    bad = [row for row in run.events("inject") if row["kind"] == "bad_batch"]
    return dataclasses.replace(
        cfg,
        run=dataclasses.replace(cfg.run, dir=str(scratch.path)),
        eval=dataclasses.replace(cfg.eval, every=0),
        launch=ft.LaunchConfig(max_restarts=0),
        checkpoint=ft.CheckpointConfig(every=0, memory_every=0, start_over=True),
        spike=ft.SpikeConfig(enabled=False),
        inject=[ft.Fault("bad_batch", row["step"], steps=row["steps"]) for row in bad],
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Changes nothing in the run. Exits with 1 at the first step that differs."
    )
    parser.add_argument("run", help="a run's folder")
    parser.add_argument("--from", dest="first", type=int, default=1, metavar="STEP")
    parser.add_argument("--to", dest="last", type=int, metavar="STEP")
    parser.add_argument("--nproc", type=int, default=1, choices=range(1, 257), metavar="N")
    given = parser.parse_args()
    run = ft.RunDir(given.run)
    return command_line.status_of(lambda: replay(run, given.first, given.last, given.nproc))
