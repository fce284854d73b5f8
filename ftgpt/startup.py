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
from ft.base import credentials, durable
from ft.checkpoint.tiers.storage import Storage
from ft.entry import entry
from ft.entry.run_spec import RunSpec
from ft.launcher.local import fork_server
from ft.records.history import Decision, History, Settings, Wish
from ft.records.stages import planned_changes, settings_of
from ft.session.options import GROUPS, replicas_as_decision
from ft.session.provenance import Code
from ft.session.rank import Rank
from ftgpt import corpora, init_from, resume_checks, source_records, stages
from ftgpt.resolve import Request
from ftgpt.stored_run import StoredRun

Train = Callable[[ft.Session, Config, corpora.Data], ft.Exit]


def start(request: Request, train: Train) -> ft.Exit:
    """Run `train(session, cfg, corpus)` on this node's ranks, until the run ends or stops."""
    fork_server.preload([train.__module__])
    fork_server.replace_to_import(request.config.model.modules())
    return entry.start(GptRunSpec(request, train))


class GptRunSpec(RunSpec):
    """A run whose settings are a Hydra config, and whose data is a prepared corpus or mixture."""

    corpus: corpora.Data  # set by `prepare`

    def __init__(self, request: Request, train: Train) -> None:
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
            stop_at=cfg.train.stop_at,
            libraries=cfg.model.libraries,
            **{name: getattr(cfg, name) for name in GROUPS},
        )
        self.cfg = cfg
        self._request = request
        self._begun: StoredRun | None = None  # as the folder is once the launcher has its lock
        self._source_names = set(cfg.data.mix)  # `prepare` adds those that the run had before

    def config(self) -> dict[str, Any]:
        return credentials.hide(asdict(self.cfg))

    def decision_settings(self, config: dict[str, Any]) -> Settings:
        # A source that a launch does not have, because it came later or was dropped, has weight 0.
        absent = {f"data.mix.{name}.weight": 0.0 for name in sorted(self._source_names)}
        return (
            absent | keys.stored_values(config, keys.Kind.DECISION) | replicas_as_decision(config)
        )

    def planned_changes(self, history: History, first: Settings) -> list[Decision]:
        return planned_changes(history, first)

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
        self._begun = StoredRun.read(run)
        resume_checks.check(self.cfg, self._begun)
        self._source_names |= self._begun.sources.keys()

    def prepare(self, run: ft.RunDir) -> None:
        self.corpus = corpora.open_for_run(
            self.cfg.data, run, self._begun, self._request.last_data, self.cfg.model.block_size
        )

    def check_inputs(self, run: ft.RunDir, is_joining: bool) -> None:
        if self.launch.node_range()[1] > 1:  # other nodes may have trained while this one prepared
            self._begun = StoredRun.read(run) if is_joining else StoredRun.if_begun(run)
        corpora.check(self.cfg, self.corpus, self._begun)
        if self._begun and self.corpus.is_packed and self.cfg.data.mix.keys() - self._begun.sources:
            self._try_the_model()  # these may be the run's first conversations

    def is_finished(self, run: ft.RunDir) -> bool:
        if not (self._begun and resume_checks.has_no_step_left(self.cfg, self._begun)):
            return False
        storage = Storage.of(self.checkpoint, run)
        last_step = self._begun.progress.finished_step or 0
        for stored in storage.survey(run, self._begun.history, [last_step]):
            # If it is damaged, the run goes on and makes it again.
            return stored.manifest is not None and not storage.problem(stored.manifest)
        return True  # the user has moved the last checkpoint away

    def record_first_launch(self, run: ft.RunDir, environment: dict[str, Any]) -> None:
        """Write the config, the corpus's identity and the tokenizer into a new run folder."""
        planned = [settings_of(stage).get("train.steps", 0) for stage in self.cfg.stages]
        steps = max([self.cfg.train.steps, *planned])
        for fault in self.inject:
            if fault.step > steps:
                raise ft.InputError(
                    f"inject: step {fault.step} would never fire, with {steps} steps"
                )
        if self.profile and self.profile[0] > steps:
            raise ft.InputError(f"train.profile={self.profile} is beyond train.steps={steps}")
        for file in run.tokenizer_file, run.chat_template_file:
            if file.exists() and not run.environment_file.exists():
                raise ft.InputError(f"run.dir={run.path} holds a {file.name} that is not a run's")

        model_warnings = self._try_the_model()
        inputs: dict[str, Any] = {}
        if self.cfg.run.init_from:
            inputs["init_from"] = init_from.pin(self.cfg, run, self.corpus)
        inputs["data"] = corpora.identity(self.corpus)
        run.create(asdict(self.cfg), environment | inputs)
        durable.write(run.tokenizer_file, self.corpus.tokenizer().to_json().encode())
        for warning in model_warnings:
            run.warn(warning)

    def _try_the_model(self) -> list[str]:
        masks = self.cfg.model.document_mask or self.corpus.is_packed
        model = dataclasses.replace(self.cfg.model, document_mask=masks)
        # To ask the GPU whether it has bf16 would cost the launcher a context on it.
        may_be_bf16 = self.parallel.precision == "auto" and self.device_type == "cuda"
        is_bf16 = may_be_bf16 or self.parallel.precision == "bf16"
        return model.check(self.corpus.vocab_size, torch.bfloat16 if is_bf16 else torch.float32)

    def record_launch(self, run: ft.RunDir) -> None:
        self._record_chat_template(run)
        if isinstance(self.corpus, data.Mixture):
            earlier = self._begun.sources if self._begun else {}
            source_records.write(run, earlier, self.corpus, self.cfg.data)
        named_before = self._begun.named if self._begun else set()
        # `resume` cannot find out what the commands of an earlier release have named.
        is_unknown = named_before is None and self._request.is_resume
        named = None if is_unknown else sorted(self._request.named.union(named_before or ()))
        run.record_last_launch(self.config(), Path.cwd(), named)

    def _record_chat_template(self, run: ft.RunDir) -> None:
        """The run keeps a copy, for its exports. A launch that made no step may have left one."""
        template = self.corpus.chat_template()
        if not self._begun:
            run.chat_template_file.unlink(missing_ok=True)
            template = template or init_from.parents_template(self.cfg.run.init_from)
        if template and not run.chat_template_file.exists():
            durable.write(run.chat_template_file, template.encode())

    def warnings(self, run: ft.RunDir, world_size: int) -> Iterator[str]:
        for phase in self.cfg.data.phases:
            if phase.step > self.cfg.train.steps:
                yield f"data.phases has step {phase.step}, but train.steps={self.cfg.train.steps}"
        if self._begun:
            yield from resume_checks.warnings(self.cfg, self._begun)
        if self._begun and self._request.is_resume:
            yield from stages.warnings(self.cfg, self._request.named, self._begun)
        yield from corpora.warnings(self.corpus)
        count = self.cfg.train.global_batch // self.cfg.train.micro_batch
        if count < world_size and self.cfg.elastic.batch == "fixed":
            yield (
                f"a step has {count} micro-batches; of {world_size} ranks, {world_size - count} "
                "would add nothing. Raise train.global_batch or lower train.micro_batch"
            )

    def wish(self, world_size: int) -> Wish:
        wish = super().wish(world_size)
        if not self._request.is_resume:
            return wish
        named = [key for key in wish.settings if self._request.names(key)]
        if "parallel.reduce" in named:
            named += replicas_as_decision(self.config())
        return dataclasses.replace(wish, named=named)

    def open_session(self, rank: Rank) -> ft.Session:
        found = rank.find_checkpoint()
        # The launcher checks this only if the logs and storage agree that the run is that far.
        if found.manifest:
            first, history = rank.first_settings, rank.generation.history
            done = resume_checks.steps_done(self.cfg, history, found.manifest)
            rank.group.lead(
                lambda: resume_checks.check_length(
                    self.cfg, rank.run.path, first, history, found.step, done
                )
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
