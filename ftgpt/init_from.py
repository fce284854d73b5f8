"""`run.init_from`: starts a run from existing weights, in place of random ones.

The source is `hf:NAME` for a Hugging Face model, or the folder of a run or of a checkpoint. It is
used at three moments:

1. `adopt` copies a Hugging Face model's shape and tokenizer, or a run's tokenizer, into the config.
2. `pin` checks the source at the run's first launch, and records exactly which weights it means.
3. `load` loads those weights on every rank, whenever the run starts from step 0.
"""

from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import data
import ft
import gpt
from configs.schema import Config
from data.tokenizer import HubTokenizer, stored_tokenizer
from ft.errors import Stopped
from ftgpt.corpora import Data
from ftgpt.run_kind import require_train_run
from gpt.hub import HubUnreachableError

HUB_PREFIX = "hf:"
_NO_CHAT_SETTINGS = (None, None)


def adopt(values: dict[str, Any], overridden: Collection[str]) -> None:
    """Give a config the shape and tokenizer of the model that it starts from, unless it has them.

    Args:
        values: The config as nested dicts. It is changed in place.
        overridden: The keys and groups that the command line names.
    """
    source = values["run"]["init_from"]
    if not source:
        return
    run = ft.RunDir(values["run"]["dir"])
    data_values = values["data"]
    has_own_tokenizer = data_values["source"] == "tokens" and data.Corpus.is_at(data_values["path"])
    needs_tokenizer = not has_own_tokenizer and not data_values["tokenizer"]
    if not source.startswith(HUB_PREFIX):
        if needs_tokenizer:
            data_values["tokenizer"] = _tokenizer_of_checkpoint(source, run)
        return
    model, tokenizer = _shape_and_tokenizer(source, run)
    if "model" not in overridden:  # `model=NAME` chooses the whole shape itself
        defaults = asdict(gpt.ModelConfig())
        for key, value in values["model"].items():
            if f"model.{key}" in overridden or value != defaults.get(key):
                model[key] = value
        values["model"] = model
    if needs_tokenizer:
        data_values["tokenizer"] = tokenizer
        if not tokenizer and _has_text(data_values) and not run.has_begun():
            raise ft.InputError(
                f"run.init_from={source} has no tokenizer. Set data.tokenizer to the one that the "
                "model was trained with: a Hub name, a folder, a tokenizer.json, or byte"
            )


def _has_text(data_values: dict[str, Any]) -> bool:
    """Return whether some of the data has yet to be tokenized."""
    is_mixture = data_values["source"] == "mix"
    sources = list(data_values["mix"].values()) if is_mixture else [data_values]
    return any(
        source.get("source") != "tokens" and not data.Corpus.is_at(source.get("path"))
        for source in sources
        if isinstance(source, dict)  # anything else is refused later
    )


def _tokenizer_of_checkpoint(source: str, run: ft.RunDir) -> str | None:
    """Return the `data.tokenizer` for weights of a run that has a Hugging Face tokenizer."""
    if run.has_begun():
        require_train_run(run)
        first_config = run.first_config()
        is_same_source = first_config["run"]["init_from"] == source
        return first_config["data"]["tokenizer"] if is_same_source else None
    folder = Path(source).expanduser()
    if (folder / "manifest.json").exists():  # it is RUN/checkpoints/step-N
        folder = folder.resolve().parent.parent
    file = ft.RunDir(folder).tokenizer_file
    if file.exists() and isinstance(stored_tokenizer(file), HubTokenizer):
        return str(file.resolve())
    return None


def _shape_and_tokenizer(source: str, run: ft.RunDir) -> tuple[dict[str, Any], str | None]:
    """Return the `model` values and the `data.tokenizer` of a Hugging Face model."""
    if run.has_begun():
        require_train_run(run)
        first_config = run.first_config()
        if first_config["run"]["init_from"] == source:
            return _recorded_shape_and_tokenizer(source, run, first_config)
    published = gpt.Pretrained(source.removeprefix(HUB_PREFIX))
    return asdict(published.config()), published.tokenizer()


def _recorded_shape_and_tokenizer(
    source: str, run: ft.RunDir, first_config: dict[str, Any]
) -> tuple[dict[str, Any], str | None]:
    """Take them from the run's own record, so that a resume needs neither the Hub nor the model."""
    # Dropout is the user's setting, not a part of the published shape.
    model = first_config["model"] | {"dropout": gpt.ModelConfig.dropout}
    tokenizer = first_config["data"]["tokenizer"]
    is_local_model = run.environment()["init_from"]["revision"] is None
    uses_models_tokenizer = tokenizer == source.removeprefix(HUB_PREFIX)
    if is_local_model and uses_models_tokenizer and not Path(tokenizer).expanduser().exists():
        tokenizer = str(run.tokenizer_file)  # the model's folder is gone, so use the run's copy
    return model, tokenizer


def pin(config: Config, run: ft.RunDir, corpus: Data) -> dict[str, Any]:
    """Check the source, and return the exact Hub revision or checkpoint step that it means now.

    The run records the result. If it must start from step 0 again, it gets the same weights, even
    if the source run has trained further or the model on the Hub has changed.
    """
    source = str(config.run.init_from)
    if source.startswith(HUB_PREFIX):
        return asdict(_pin_published(source.removeprefix(HUB_PREFIX), config, run, corpus))
    return asdict(_pin_checkpoint(source, run, corpus))


def _pin_published(name: str, config: Config, run: ft.RunDir, corpus: Data) -> gpt.Pretrained:
    published = gpt.Pretrained(name).pinned()
    _check_shape(config.model, published, corpus.vocab_size)
    with torch.device("meta"):
        model = config.model.build(corpus.vocab_size)
    # This also downloads the weights. Later, the watchdog could take that for a hang.
    published.check_weights(model)
    if published.tokenizer():
        _compare_tokenizers(
            f"{name}@{published.revision}" if published.revision else name, corpus, run
        )
    return published


def _compare_tokenizers(name: str, corpus: Data, run: ft.RunDir) -> None:
    """The run has a tokenizer already, so it can go on even if the model's own cannot be read."""
    try:
        theirs = data.make_tokenizer(name, ())
    except data.CorpusError as error:
        run.warn(f"cannot compare the run's tokenizer with that of run.init_from: {error}")
    else:
        _warn_if_other_tokens(theirs, name, corpus, run)


def _pin_checkpoint(source: str, run: ft.RunDir, corpus: Data) -> ft.Weights:
    source_run = ft.RunDir(source)
    is_run_folder = source_run.environment_file.exists()
    try:
        if is_run_folder:
            require_train_run(source_run)
        weights = ft.Weights.at(source)
    except ft.InputError as error:
        raise ft.InputError(f"run.init_from: {error}") from error
    if is_run_folder:
        reached = source_run.saved_step()
        if reached > weights.step:
            run.warn(f"{source} got to step {reached}, but has stored only step {weights.step}")
    else:
        source_run = ft.RunDir(Path(weights.root).parent)  # checkpoints are usually inside a run
    if source_run.tokenizer_file.exists():
        file = source_run.tokenizer_file
        _warn_if_other_tokens(stored_tokenizer(file), str(file), corpus, run)
    return weights


def load(model: gpt.Model, pinned: dict[str, Any], group: ft.Group) -> None:
    """Fill the sharded model with the weights that `pin` chose. Every rank must call this."""
    is_checkpoint = "root" in pinned
    try:
        if is_checkpoint:
            ft.Weights(**pinned).load_sharded(model, group)
        else:
            # `pin` has checked the files. A run that an older version began must get the weights
            # that it had, even from files that a new run would refuse.
            fill = gpt.Pretrained(**pinned).initialiser(model, check=False)
            ft.initialise(model.named_parameters(), fill, seed=0)
    except HubUnreachableError as error:
        raise Stopped(f"run.init_from: {error}") from error
    except (ft.InputError, gpt.ModelError) as error:
        raise ft.InputError(f"run.init_from: {error}") from error


def _check_shape(ours: gpt.ModelConfig, published: gpt.Pretrained, vocab_size: int) -> None:
    """Refuse a model config that the published weights do not fit, and say what it needs."""
    given = asdict(ours)
    given["vocab_size"] = ours.vocab_size or vocab_size
    needed = asdict(published.config())
    needed["dropout"] = ours.dropout  # any value fits the weights
    needed["document_mask"] = ours.document_mask  # the same
    # A shorter context fits too. It only leaves some positions unused.
    needed["block_size"] = min(ours.block_size, needed["block_size"])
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


def _warn_if_other_tokens(
    source_tokenizer: data.Tokenizer, name: str, corpus: Data, run: ft.RunDir
) -> None:
    """Warn if the run's tokenizer is not that of the weights. `name` is their `data.tokenizer`."""
    tokenizer = corpus.tokenizer()
    theirs, ours = source_tokenizer.to_hub(), tokenizer.to_hub()
    if not theirs or not ours:
        return
    if theirs.get_vocab() != ours.get_vocab() or _frame(source_tokenizer) != _frame(tokenizer):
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
