"""From a checked config to running ranks: what `ftgpt train` adds to `ft.run`."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import data
import ft
from configs import keys
from configs.schema import Config
from ft.base import credentials
from ft.entry import entry
from ft.entry.run_spec import RunSpec
from ft.launcher.local import fork_server
from ft.records.history import Settings, Wish
from ft.session.options import GROUPS
from ft.session.provenance import Code
from ft.session.rank import Rank
from ftgpt import corpora, preflight, run_settings, source_records
from ftgpt.command_line import Request

Train = Callable[[ft.Session, Config, corpora.Data], ft.Exit]


def start(request: Request, train: Train, last_data: data.DataConfig | None = None) -> ft.Exit:
    """Run `train(session, cfg, corpus)` on this node's ranks, until the run ends or stops.

    `ftgpt resume` gives `last_data`: the run's data settings before any override.
    """
    fork_server.preload([train.__module__])
    return entry.start(GptRunSpec(request, train, last_data))


class GptRunSpec(RunSpec):
    """A run whose settings are a Hydra config, and whose data is a prepared corpus or mixture."""

    corpus: corpora.Data  # set by `prepare`

    def __init__(
        self, request: Request, train: Train, last_data: data.DataConfig | None = None
    ) -> None:
        cfg = request.config
        super().__init__(
            train=train,
            run_dir=cfg.run.dir,
            seed=cfg.seed,
            device=cfg.train.device,
            threads=cfg.train.threads,
            profile=cfg.train.profile,
            inject=cfg.inject,
            elastic=cfg.elastic,
            **{name: getattr(cfg, name) for name in GROUPS},
        )
        self.cfg = cfg
        self._named = request.named
        self._last_data = last_data
        self._is_resume = last_data is not None
        self._source_names = set(cfg.data.mix)  # `prepare` adds those that the run had before

    def config(self) -> dict[str, Any]:
        return credentials.hide(asdict(self.cfg))

    def decision_settings(self, config: dict[str, Any]) -> Settings:
        # A source that a launch does not have, because it came later or was dropped, has weight 0.
        absent = {f"data.mix.{name}.weight": 0.0 for name in sorted(self._source_names)}
        return absent | keys.stored_values(config, keys.Kind.DECISION)

    def common_settings(self) -> Settings:
        # Nodes may have the data at other paths. The tokens' fingerprints are compared instead.
        paths = {"data.path", "data.cache_dir", *(f"data.mix.{n}.path" for n in self.cfg.data.mix)}
        common = {k: value for k, value in super().common_settings().items() if k not in paths}
        if self.cfg.data.mix:
            common["data.mix"] = sorted(self.cfg.data.mix)
        return common

    def affects_time(self, key: str) -> bool:
        return super().affects_time(key) or key.startswith(("model.", "train.micro_batch"))

    def compiles(self) -> bool:
        return self.parallel.compiles(torch.device(self.device_type))

    def code(self) -> Code:
        """The training script's `CODE`, which it made as it was imported."""
        return sys.modules[self.train.__module__].CODE

    def check_fixed_settings(self, run: ft.RunDir) -> None:
        preflight.check_fixed_keys(self.cfg, run)
        run_settings.check_new_weights(self.cfg, run)

    def prepare(self, run: ft.RunDir) -> None:
        self.corpus = corpora.open_for_run(self.cfg.data, run, self._last_data)
        self._source_names |= self._recorded_sources(run).keys()

    def _recorded_sources(self, run: ft.RunDir) -> dict[str, source_records.SourceRecord]:
        return source_records.read(run) if self.cfg.data.mix and run.has_begun() else {}

    def check_inputs(self, run: ft.RunDir, is_joining: bool) -> None:
        corpora.check(self.cfg, run, self.corpus, is_recorded=is_joining or run.has_begun())

    def is_finished(self, run: ft.RunDir) -> bool:
        return preflight.is_finished(self.cfg, run)

    def record_first_launch(self, run: ft.RunDir, environment: dict[str, Any]) -> None:
        preflight.record_first_launch(self.cfg, run, self.corpus, environment)

    def record_launch(self, run: ft.RunDir) -> None:
        if isinstance(self.corpus, data.Mixture):
            source_records.write(run, self._recorded_sources(run), self.corpus, self.cfg.data)
        named_before = run_settings.named_so_far(run) if run.has_begun() else set()
        # `resume` cannot find out what the commands of an earlier release have named.
        is_unknown = named_before is None and self._is_resume
        named = None if is_unknown else sorted(self._named.union(named_before or ()))
        run.record_last_launch(self.config(), Path.cwd(), named)

    def warnings(self, run: ft.RunDir, world_size: int) -> Iterator[str]:
        yield from run_settings.warn_of_weights(self.cfg, run)
        yield from corpora.warnings(self.corpus)
        count = self.cfg.train.global_batch // self.cfg.train.micro_batch
        if count < world_size and self.cfg.elastic.batch == "fixed":
            yield (
                f"a step has {count} micro-batches; of {world_size} ranks, {world_size - count} "
                "would add nothing. Raise train.global_batch or lower train.micro_batch"
            )

    def wish(self, world_size: int) -> Wish:
        wish = super().wish(world_size)
        if not self._is_resume:
            return wish
        named = [key for key in wish.settings if run_settings.is_named(key, self._named)]
        return dataclasses.replace(wish, named=named)

    def open_session(self, rank: Rank) -> ft.Session:
        found = rank.find_checkpoint()
        # The launcher checks this only if the logs and storage agree that the run is that far.
        if found.manifest:
            decisions = rank.generation.history
            done = preflight.steps_done(self.cfg, decisions, found.manifest)
            rank.group.lead(
                lambda: preflight.check_length(self.cfg, rank.run, decisions, found.step, done)
            )
        return ft.Session.open(rank, found)

    def call_warm_up(self, standby: ft.Standby) -> None:
        """Call the training script's `warm_up`, if it has one."""
        if warm_up := getattr(sys.modules[self.train.__module__], "warm_up", None):
            warm_up(standby, self.cfg, self.corpus)
        else:
            super().call_warm_up(standby)

    def call_train(self, session: ft.Session) -> None:
        self.train(session, self.cfg, self.corpus)
