"""`run.init_from`: starts a run from existing weights, in place of random ones.

The source is `hf:NAME` for a Hugging Face model, or the folder of a run or of a checkpoint. It is
used at three moments:

1. `adopt` copies the source's model keys and tokenizer into the config.
2. `pin` checks the source at the run's first launch, and records exactly which weights it means.
3. `load` loads those weights on every rank, whenever the run starts from step 0.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import data
import ft
import gpt
from configs import keys
from configs.schema import Config
from data.tokenizer import ByteTokenizer, CharTokenizer, NoTokenizer, stored_tokenizer
from ft.base.errors import error_with
from ft.base.remote import UnreachableError
from ft.checkpoint import ownership
from ft.checkpoint.tiers.storage import Storage
from ft.entry.config_checks import STORAGE
from ft.parallel import sharding
from ft.parallel.group import Group
from ft.records.place import has_run
from ft.records.settings import show
from ftgpt import composing
from ftgpt.composing import Composed
from ftgpt.corpora import Data
from ftgpt.stored_run import StoredRun, first_config
from gpt.base import merged

HUB_PREFIX = "hf:"
_NO_CHAT_SETTINGS = (None, None)
_FREE_KEYS = ("block_size", "dropout", "document_mask", "mask_shows_bos", "config")


def adopt(point: Composed, begun: StoredRun | None) -> list[str]:
    """Give a config the model keys and the tokenizer of the weights that it starts from.

    Keys that the user has set stay. Returns a note of what a new run has taken from another run.

    Args:
        point: The command's config. Its values are changed in place.
        begun: The run that the command resumes, if any. Its own record then serves, so a resume
            needs neither the Hub nor the other run.
    """
    values = point.values
    source = values["run"]["init_from"]
    if not source or (begun and begun.first.run.init_from != source):
        return []  # the second is a change of a fixed key, which the launch refuses
    is_published = source.startswith(HUB_PREFIX)
    data_values = values["data"]
    has_own_tokenizer = data_values["source"] == "tokens" and data.Corpus.is_at(data_values["path"])
    needs_tokenizer = not has_own_tokenizer and "tokenizer" not in point.chosen("data")
    inherited: dict[str, Any] = {}  # the keys of `data`, besides the tokenizer
    if begun:
        inherited = {key: getattr(begun.first.data, key) for key in ("order", "chat_template")}
        model, tokenizer = _recorded_model_and_tokenizer(source, begun)
    elif is_published:
        published = gpt.Pretrained(source.removeprefix(HUB_PREFIX))
        model = asdict(published.config(values["model"]["arch"]))
        tokenizer = published.tokenizer()
    elif parent := _parent_of(source):
        model = asdict(first_config(parent).model) | {"mask_shows_bos": True}
        tokenizer = _tokenizer_of(parent)
        # In the parent's order, the same data would begin with the batches that it has just seen.
        inherited = {"order": first_config(parent).data.order + 1}
        if parent.chat_template_file.exists() and _has_chats(data_values):
            inherited["chat_template"] = str(parent.chat_template_file.resolve())
    else:
        _require_own_model_and_tokenizer(source, point, needs_tokenizer)
        data_values["order"] = point.chosen("data").get("order", 1)
        return []

    before = keys.flatten(values)
    data_values |= {
        key: value for key, value in inherited.items() if key not in point.chosen("data")
    }
    named = composing.named_keys(point.overrides)
    chosen = point.chosen("model")
    if ("model" in named or "arch" in chosen) and values["model"]["arch"] != model["arch"]:
        raise ft.InputError(
            f"run.init_from={source} has model.arch={model['arch']}. Leave out the other `model`"
        )
    values["model"] = merged(model, chosen)
    stretches = (
        chosen.get("rope_type") in ("yarn", "llama3") and model.get("rope_type") == "default"
    )
    if stretches and "rope_original_block_size" not in chosen:
        values["model"]["rope_original_block_size"] = model["block_size"]
    # `char` would collect another alphabet, whose ids mean other characters to the weights.
    is_parents_alphabet = data_values["tokenizer"] == "char" and _is_char_tokenizer(tokenizer)
    if needs_tokenizer or is_parents_alphabet:
        data_values["tokenizer"] = tokenizer or data_values["tokenizer"]
        if not data_values["tokenizer"] and _has_text(data_values) and not begun:
            raise ft.InputError(
                f"run.init_from={source} has no tokenizer. Set data.tokenizer to the one that the "
                "model was trained with: a Hub name, a folder, a tokenizer.json, or byte"
            )
    after = keys.flatten(values)
    after.pop("model.published", None)  # it is a whole file
    taken = [f"{key}={show(value)}" for key, value in after.items() if before.get(key) != value]
    return [f"from {source}: {' '.join(taken)}"] if taken and not begun else []


def _sources(data_values: dict[str, Any]) -> list[dict[str, Any]]:
    is_mixture = data_values["source"] == "mix"
    sources = data_values["mix"].values() if is_mixture else [data_values]
    return [source for source in sources if isinstance(source, dict)]  # others are refused later


def _has_text(data_values: dict[str, Any]) -> bool:
    """Return whether some of the data has yet to be tokenized."""
    return any(
        source.get("source") != "tokens" and not data.Corpus.is_at(source.get("path"))
        for source in _sources(data_values)
    )


def _has_chats(data_values: dict[str, Any]) -> bool:
    return any(source.get("source") == "chat" for source in _sources(data_values))


def parents_template(source: str | None) -> str | None:
    """Return the chat template of the run that `run.init_from` names, if it has one."""
    parent = _parent_of(source) if source and not source.startswith(HUB_PREFIX) else None
    return parent.chat_template() if parent else None


def _parent_of(source: str) -> ft.RunDir | None:
    """Return the run at `source`, or the run of the checkpoint at `source` if it can be found."""
    if not STORAGE.holds(source):
        return None  # `validate` says what is wrong
    if ft.RunDir(source).environment_file.exists():
        return ft.RunDir(source)
    try:
        weights = ft.Weights.at(source)
    except ft.InputError as error:
        raise ft.InputError(f"run.init_from: {error}") from error
    around = Path(weights.root).resolve().parent
    if has_run(around, weights.manifest().run_id):
        return ft.RunDir(around)
    return ownership.run_of(Storage(weights.root))


def _tokenizer_of(parent: ft.RunDir) -> str | None:
    """Return the `data.tokenizer` that gives a run's ids, or None if the run had no tokenizer."""
    if not parent.tokenizer_file.exists():
        return None
    tokenizer = stored_tokenizer(parent.tokenizer_file)
    if isinstance(tokenizer, NoTokenizer):
        return None
    return "byte" if isinstance(tokenizer, ByteTokenizer) else str(parent.tokenizer_file.resolve())


def _is_char_tokenizer(name: str | None) -> bool:
    is_file = name is not None and Path(name).is_file()
    return is_file and isinstance(stored_tokenizer(Path(str(name))), CharTokenizer)


def _require_own_model_and_tokenizer(source: str, point: Composed, needs_tokenizer: bool) -> None:
    """A checkpoint alone has only shapes, and many models and tokenizers fit those."""
    has_model = "n_head" in point.chosen("model") or "model" in composing.named_keys(
        point.overrides
    )
    lacks_tokenizer = needs_tokenizer and _has_text(point.values["data"])
    if STORAGE.holds(source) and (not has_model or lacks_tokenizer):
        raise ft.InputError(
            f"the run of run.init_from={source} cannot be found, so nothing says which model and "
            "tokenizer it has. Give the run's folder, or set all its model keys and "
            "data.tokenizer, as in model=tiny data.tokenizer=byte"
        )


def _recorded_model_and_tokenizer(source: str, run: StoredRun) -> tuple[dict[str, Any], str | None]:
    model = asdict(run.config().model)
    tokenizer = run.first.data.tokenizer
    pinned = run.environment["init_from"]
    is_local_model = pinned.get("revision") is None and tokenizer == source.removeprefix(HUB_PREFIX)
    if is_local_model and not Path(str(tokenizer)).expanduser().exists():
        tokenizer = str(
            run.folder.tokenizer_file
        )  # the model's folder is gone, so use the run's copy
    return model, tokenizer


def pin(config: Config, run: ft.RunDir, corpus: Data) -> dict[str, Any]:
    """Check the source, and return the exact Hub revision or checkpoint step that it means now.

    The run records the result. If it must start from step 0 again, it gets the same weights, even
    if the source run has trained further or the model on the Hub has changed.
    """
    source = str(config.run.init_from)
    if source.startswith(HUB_PREFIX):
        return asdict(_pin_published(source.removeprefix(HUB_PREFIX), config, run, corpus))
    return asdict(_pin_checkpoint(source, config, run, corpus))


def _pin_published(name: str, config: Config, run: ft.RunDir, corpus: Data) -> gpt.Pretrained:
    published = gpt.Pretrained(name).pinned()
    _check_shape(config.model, published, corpus.vocab_size)
    with torch.device("meta"):
        model = config.model.build(corpus.vocab_size)
    # This also downloads the weights. Later, the watchdog could take that for a hang.
    published.check_weights(model)
    if published.tokenizer():
        tokenizer = f"{name}@{published.revision}" if published.revision else name
        _compare_tokenizers(tokenizer, config, corpus, run)
    return published


def _compare_tokenizers(name: str, config: Config, corpus: Data, run: ft.RunDir) -> None:
    """The run has a tokenizer already, so it can go on even if the model's own cannot be read."""
    try:
        theirs = data.make_tokenizer(name, ())
    except (data.CorpusError, UnreachableError) as error:
        run.warn(f"cannot compare the run's tokenizer with that of run.init_from: {error}")
    else:
        _check_tokens(theirs, name, config, corpus, run)


def _pin_checkpoint(source: str, config: Config, run: ft.RunDir, corpus: Data) -> ft.Weights:
    try:
        weights = ft.Weights.at(source)
    except ft.InputError as error:
        raise ft.InputError(f"run.init_from: {error}") from error
    parent = _parent_of(source)
    name = first_config(parent).optim.name if parent else config.optim.name
    if config.run.keep_optimizer and name != config.optim.name:
        raise ft.InputError(f"run.keep_optimizer needs optim.name={name}, as {source} has")
    if parent and parent.path == Path(source).expanduser() and parent.saved_step() > weights.step:
        reached = parent.saved_step()
        run.warn(f"{source} got to step {reached}, but has stored only step {weights.step}")
    if parent and parent.tokenizer_file.exists():
        file = parent.tokenizer_file
        _check_tokens(stored_tokenizer(file), str(file), config, corpus, run)
    return weights


def load(model: gpt.Model, pinned: dict[str, Any], group: Group, optimizer: Any = None) -> None:
    """Fill the sharded model, and any optimizer, from what `pin` chose. Every rank calls this."""
    is_checkpoint = "root" in pinned
    try:
        if is_checkpoint:
            ft.Weights(**pinned).load_sharded(model, group, optimizer)
        else:
            # `pin` has checked the files. A run that an older version began must get the weights
            # that it had, even from files that a new run would refuse.
            fill = gpt.Pretrained(**pinned).initialiser(model, check=False)
            sharding.initialise(model.saved_tensors(), fill, seed=0)
    except ft.Fatal as error:
        raise error_with(error.status, f"run.init_from: {error}") from error


def _check_shape(ours: gpt.ModelConfig, published: gpt.Pretrained, vocab_size: int) -> None:
    """Refuse a model config that the published weights do not fit, and say what it needs."""
    given = asdict(ours)
    given["vocab_size"] = ours.vocab_size or vocab_size
    needed = asdict(published.config(ours.arch))
    for key in needed:  # the weights' shapes are checked apart, and may allow any value of these
        if key in _FREE_KEYS or key.startswith("rope_"):
            needed[key] = given.get(key)
    fixes = [
        f"model.{key}={'null' if value is None else value}"
        for key, value in needed.items()
        if given.get(key) != value
    ]
    if fixes:
        raise ft.InputError(
            f"run.init_from=hf:{published.name} needs {' '.join(fixes)}. "
            "Leave out those keys and any model= or experiment= that sets them"
        )


def _check_tokens(
    source_tokenizer: data.Tokenizer, name: str, config: Config, corpus: Data, run: ft.RunDir
) -> None:
    """Refuse other tokens than those of the weights, unless the user has chosen their tokenizer.

    `name` is the `data.tokenizer` of the weights.
    """
    tokenizer = corpus.tokenizer()
    theirs, ours = source_tokenizer.to_hub(), tokenizer.to_hub()
    if not theirs or not ours:
        return
    if theirs.get_vocab() != ours.get_vocab() or _frame(source_tokenizer) != _frame(tokenizer):
        if not config.data.tokenizer:  # it is a prepared corpus, which has its own
            raise ft.InputError(
                f"run.init_from was trained with other tokens than {config.data.path} has. "
                f"Prepare the text again, with data.tokenizer={name}"
            )
        run.warn(
            f"run.init_from was trained with other tokens; to keep them, data.tokenizer={name}"
        )
    elif _chat_settings(source_tokenizer) not in (_chat_settings(tokenizer), _NO_CHAT_SETTINGS):
        run.warn(
            "an export will lack the chat template or the stop ids of run.init_from; to keep "
            f"them, prepare the corpus with data.tokenizer={name}"
        )


def _frame(tokenizer: data.Tokenizer) -> tuple[tuple[int, ...], int]:
    return tokenizer.begin_of_text, tokenizer.end_of_text


def _chat_settings(tokenizer: data.Tokenizer) -> tuple[Any, list[int] | None]:
    """Return the chat template, and the stop ids if there are more than the end-of-text id."""
    configs = tokenizer.hub_configs()
    template = configs.get("tokenizer_config.json", {}).get("chat_template")
    stops = configs.get("generation_config.json", {}).get("eos_token_id")
    return template, stops if isinstance(stops, list) and len(stops) > 1 else None
