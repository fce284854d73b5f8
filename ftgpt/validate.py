"""Refusing impossible values by name, before anything starts. `ft` has the rules for its keys."""

import itertools
import re
from collections.abc import Iterator, Sized
from dataclasses import asdict

from configs.keys import flatten
from configs.schema import Config
from data import DataConfig
from data.mixture import for_source
from ft import InputError, OptimConfig
from ft.entry import config_checks
from ft.entry.config_checks import NOT_NEGATIVE, POSITIVE, STORAGE, Rule, one_of

_BELOW_ONE = Rule("at least 0 and below 1", lambda value: 0 <= value < 1)
_NOT_EMPTY = Rule("given", bool)

MAX_SOURCES = 10_000
MAX_PHASES = 1000
_SOURCE_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,99}")

# These hold for a single corpus, and for each source of a mixture.
_CORPUS_RULES = {
    "data.source": one_of("torch", "text", "hub", "tokens", "chat"),
    "data.format": one_of("auto", "text", "json", "csv", "tsv", "parquet", "uint16", "uint32"),
    "data.field": _NOT_EMPTY,
    "data.sha256": Rule("64 hex digits", lambda value: bool(re.fullmatch("[0-9a-f]{64}", value))),
    "data.max_tokens": POSITIVE,
    "data.val_fraction": _BELOW_ONE,
}
_RULES = {
    "run.init_from": STORAGE,
    "model.n_layer": POSITIVE,
    "model.n_head": POSITIVE,
    "model.n_embd": POSITIVE,
    "model.block_size": POSITIVE,
    "model.vocab_size": POSITIVE,
    "model.dropout": _BELOW_ONE,
    "data.source": one_of("torch", "text", "hub", "tokens", "chat", "mix"),
    "data.order": NOT_NEGATIVE,
    "data.tokenizer": _NOT_EMPTY,
    "data.val_fraction": _BELOW_ONE,
    "data.val_split": one_of("end", "spread"),
    "data.cache_dir": _NOT_EMPTY,
    "train.steps": POSITIVE,
    "train.global_batch": POSITIVE,
    "train.micro_batch": POSITIVE,
    "train.stop_at": POSITIVE,
    "train.z_loss": NOT_NEGATIVE,
    "optim.lr": NOT_NEGATIVE,
    "optim.min_lr_ratio": Rule("from 0 to 1", lambda value: 0 <= value <= 1),
    "optim.warmup_steps": NOT_NEGATIVE,
    "optim.schedule": one_of("cosine", "wsd"),
    "optim.decay_fraction": Rule("above 0 and at most 1", lambda value: 0 < value <= 1),
    "optim.beta1": _BELOW_ONE,
    "optim.beta2": _BELOW_ONE,
    "optim.eps": POSITIVE,
    "optim.weight_decay": NOT_NEGATIVE,
    "optim.clip": NOT_NEGATIVE,
    "optim.name": one_of("adamw", "muon"),
    "optim.muon_lr_ratio": POSITIVE,
    "optim.muon_momentum": _BELOW_ONE,
    "eval.every": NOT_NEGATIVE,
    "eval.sequences": POSITIVE,
    "eval.sample_tokens": NOT_NEGATIVE,
    "elastic.batch": one_of("fixed", "per_rank"),
    "elastic.ranks": POSITIVE,
    "elastic.lr_scaling": one_of("sqrt", "linear", "none"),
    "elastic.ramp_steps": NOT_NEGATIVE,
}

# The sources that read each `data` key. With another source, the key would be silently ignored.
_READ_BY = {
    "path": ("text", "hub", "tokens", "chat"),
    "url": ("text",),
    "columns": ("text",),
    "sha256": ("text",),
    "subset": ("hub",),
    "split": ("hub",),
    "revision": ("hub",),
    "field": ("text", "hub", "chat"),
    "skip_bad_records": ("text", "hub", "chat", "tokens"),
    "parse_special_tokens": ("text", "hub"),
    "max_tokens": ("text", "hub", "torch", "chat"),
}


def validate(config: Config) -> None:
    """Raise InputError for the first problem. Later checks may rely on the earlier ones."""
    if problem := next(_problems(config), None):
        raise InputError(problem)


def check_source_count(names: Sized) -> None:
    """This comes before the other checks, as Hydra takes a minute over so many sources."""
    if len(names) > MAX_SOURCES:
        raise InputError(f"a mixture may have {MAX_SOURCES:,} sources, not {len(names):,}")


def check_source_name(name: str) -> None:
    """A name becomes a part of config keys and of metrics' names, so it must be a plain word."""
    if not _SOURCE_NAME.fullmatch(name):
        raise InputError(
            "a source's name must be a letter and then up to 99 letters, digits, _ or -, "
            f"not {name!r}"
        )


def _problems(config: Config) -> Iterator[str]:
    values = flatten(asdict(config))
    yield from config_checks.broken_rules(_RULES | config_checks.RULES, values)
    multiples = {"train.global_batch": "train.micro_batch"}
    if config.model.splits_width_among_heads:
        multiples["model.n_embd"] = "model.n_head"
    for whole, part in multiples.items():
        if values[whole] % values[part]:
            yield f"{whole}={values[whole]} must be a multiple of {part}={values[part]}"
    yield from config.model.problems()
    yield from config_checks.conflicts(config.launch, config.inject)
    is_evaluated = config.eval.every > 0
    if config.data.source == "mix":
        yield from _mixture_problems(config.data, is_evaluated)
    else:
        yield from _corpus_problems(config.data, is_evaluated)
    if config.data.chat_template and config.data.source not in ("chat", "mix"):
        yield "data.chat_template needs data=chat"
    for name in "muon_lr_ratio", "muon_momentum":
        if config.optim.name != "muon" and values[f"optim.{name}"] != getattr(OptimConfig, name):
            yield f"optim.{name} needs optim.name=muon"
    if config.run.keep_optimizer and (config.run.init_from or "hf:").startswith("hf:"):
        yield "run.keep_optimizer needs run.init_from=RUN, as only a run has an optimizer to keep"
    if config.elastic.batch == "fixed" and config.elastic.ranks:
        yield "elastic.ranks needs elastic.batch=per_rank"


def _corpus_problems(data: DataConfig, is_evaluated: bool) -> Iterator[str]:
    for name in "mix", "phases":
        if getattr(data, name):
            yield f"data.{name} needs data=mix"
    yield from config_checks.broken_rules(_CORPUS_RULES, flatten({"data": asdict(data)}))
    for name, sources in _READ_BY.items():
        if data.source not in sources and getattr(data, name) != getattr(DataConfig(), name):
            choices = " or ".join(f"data={source}" for source in sources[:2])
            yield f"data.{name} needs a source that reads it: add {choices}"
    reader = "tokens" if data.format.startswith("uint") else "text"
    is_for_chats = data.source == "chat" and data.format in ("json", "parquet")
    if data.format != "auto" and data.source != reader and not is_for_chats:
        yield f"data.format={data.format} needs data={reader}"
    if data.source in ("tokens", "chat") and data.tokenizer == "char":
        yield f"data.tokenizer=char takes its alphabet from text, and data={data.source} has none"
    if data.source != "torch" and not data.path and not (data.source == "text" and data.url):
        yield f"data={data.source} needs data.path"
    if data.url and not data.path and not data.sha256:
        yield "data.url needs data.sha256"
    if is_evaluated and not data.val_fraction:
        yield "data.val_fraction=0 holds nothing out, so it needs eval.every=0"


def _mixture_problems(data: DataConfig, is_evaluated: bool) -> Iterator[str]:
    for name in (*_READ_BY, "format"):
        if getattr(data, name) != getattr(DataConfig(), name):
            yield f"under data=mix, each source has its own data.{name}: data.mix.NAME.{name}"
    if data.tokenizer == "char":
        yield (
            "data.tokenizer=char would give each source of a mixture another alphabet. "
            "Use byte, or the tokenizer.json of a run"
        )
    if not data.mix:
        yield "data=mix needs sources: add +data.mix.NAME.path=PATH +data.mix.NAME.weight=1"
    for name, source in data.mix.items():
        check_source_name(name)
        for problem in _corpus_problems(data.of_source(name), is_evaluated):
            yield for_source(name, problem)
        if source.weight is None:
            yield f"the source {name} needs a weight, such as +data.mix.{name}.weight=1"
        elif not NOT_NEGATIVE.holds(source.weight):
            yield f"data.mix.{name}.weight must be a finite number, 0 or more, not {source.weight}"
    yield from _phase_problems(data)


def _phase_problems(data: DataConfig) -> Iterator[str]:
    steps = [phase.step for phase in data.phases]
    if len(steps) > MAX_PHASES:
        yield f"data.phases may have {MAX_PHASES:,} phases, not {len(steps):,}"
    if any(earlier >= later for earlier, later in itertools.pairwise([0, *steps])):
        yield f"the steps in data.phases must be above 0, and must rise, not {steps}"
    for phase in data.phases:
        where = f"data.phases, step {phase.step}"
        if not phase.weights:
            yield f"{where}: it has no weights"
        for name, weight in phase.weights.items():
            if name not in data.mix:
                yield f"{where}: there is no source {name}, only {', '.join(data.mix):.200}"
            if not NOT_NEGATIVE.holds(weight):
                yield f"{where}: {name} must have a finite weight of 0 or more, not {weight}"
    for step in 1, *steps:
        if not any(data.weights_at(step).values()):
            yield f"every source has weight 0 at step {step}"
