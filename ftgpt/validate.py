"""Refusing impossible values by name, before anything starts. `ft` has the rules for its keys."""

import re
from collections.abc import Iterator
from dataclasses import asdict

from configs.keys import flatten
from configs.schema import Config
from data import DataConfig
from ft import InputError, OptimConfig, config_checks
from ft.config_checks import NOT_NEGATIVE, POSITIVE, STORAGE, Rule, one_of

_BELOW_ONE = Rule("at least 0 and below 1", lambda value: 0 <= value < 1)
_NOT_EMPTY = Rule("given", bool)

_RULES = {
    "run.init_from": STORAGE,
    "model.n_layer": POSITIVE,
    "model.n_head": POSITIVE,
    "model.n_embd": POSITIVE,
    "model.block_size": POSITIVE,
    "model.vocab_size": POSITIVE,
    "model.dropout": _BELOW_ONE,
    "data.source": one_of("torch", "text", "hub", "tokens"),
    "data.format": one_of("auto", "text", "json", "csv", "parquet", "uint16", "uint32"),
    "data.field": _NOT_EMPTY,
    "data.tokenizer": _NOT_EMPTY,
    "data.sha256": Rule("64 hex digits", lambda value: bool(re.fullmatch("[0-9a-f]{64}", value))),
    "data.max_tokens": POSITIVE,
    "data.val_fraction": _BELOW_ONE,
    "data.cache_dir": _NOT_EMPTY,
    "train.steps": POSITIVE,
    "train.global_batch": POSITIVE,
    "train.micro_batch": POSITIVE,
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
_MULTIPLES = {"model.n_embd": "model.n_head", "train.global_batch": "train.micro_batch"}

# The sources that read each `data` key. With another source, the key would be silently ignored.
_READ_BY = {
    "path": ("text", "hub", "tokens"),
    "url": ("text",),
    "sha256": ("text",),
    "subset": ("hub",),
    "split": ("hub",),
    "field": ("text", "hub"),
    "max_tokens": ("text", "hub", "torch"),
}


def validate(config: Config) -> None:
    """Raise InputError for the first problem. Later checks may rely on the earlier ones."""
    if problem := next(_problems(config), None):
        raise InputError(problem)


def _problems(config: Config) -> Iterator[str]:
    values = flatten(asdict(config))
    yield from config_checks.broken_rules(_RULES | config_checks.RULES, values)
    for whole, part in _MULTIPLES.items():
        if values[whole] % values[part]:
            yield f"{whole}={values[whole]} must be a multiple of {part}={values[part]}"
    yield from config.model.problems()
    yield from config_checks.conflicts(config.launch, config.parallel, config.inject)
    yield from _data_problems(config.data)
    for name in "muon_lr_ratio", "muon_momentum":
        if config.optim.name != "muon" and values[f"optim.{name}"] != getattr(OptimConfig, name):
            yield f"optim.{name} needs optim.name=muon"
    if config.elastic.batch == "fixed" and config.elastic.ranks:
        yield "elastic.ranks needs elastic.batch=per_rank"
    if config.eval.every and not config.data.val_fraction:
        yield "data.val_fraction=0 holds nothing out, so it needs eval.every=0"


def _data_problems(data: DataConfig) -> Iterator[str]:
    for name, sources in _READ_BY.items():
        if data.source not in sources and getattr(data, name) != getattr(DataConfig(), name):
            choices = " or ".join(f"data={source}" for source in sources[:2])
            yield f"data.{name} needs a source that reads it: add {choices}"
    reader = "tokens" if data.format.startswith("uint") else "text"
    if data.format != "auto" and data.source != reader:
        yield f"data.format={data.format} needs data={reader}"
    if data.source == "tokens" and data.tokenizer == "char":
        yield "data.tokenizer=char takes its alphabet from text, and data=tokens has none"
    if data.source != "torch" and not data.path and not (data.source == "text" and data.url):
        yield f"data={data.source} needs data.path"
    if data.url and not data.path and not data.sha256:
        yield "data.url needs data.sha256"
