"""Loads a run's model into one process, to sample from it, evaluate it or export it."""

import argparse
import contextlib
import functools
import itertools
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import data
import ft
import gpt
from data.chat.template import ChatTemplate, own_template
from data.hub_tokenizer import HubConfigs
from data.tokenizer import ByteTokenizer, stored_tokenizer
from ft.checkpoint.format.manifest import Manifest
from ft.parallel import device, sharding
from ft.records import scores
from ftgpt import corpora
from ftgpt.audit_note import print_audit_note
from ftgpt.stored_run import StoredRun, first_config
from gpt.base import merged

Step = int | list[int] | None  # of a checkpoint, or of several to average, or by default the last


def parser(description: str) -> argparse.ArgumentParser:
    """Return a parser with the arguments that choose a `TrainedModel`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("run", help="a run's folder, or a checkpoint's folder inside it")
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--step", type=int, help="the checkpoint's step; by default the newest audited one"
    )
    which.add_argument(
        "--average",
        type=_steps,
        dest="step",
        metavar="STEPS",
        help="the mean of these steps' weights, such as 30,40,50",
    )
    return parser


def _steps(text: str) -> list[int]:
    names = [name.strip() for name in text.split(",")]
    if not all(map(str.isdecimal, names)) or len(set(map(int, names))) < len(names):
        raise argparse.ArgumentTypeError("give different steps, with commas between them")
    return sorted(map(int, names))


@contextlib.contextmanager
def on_any_device(folder: str, step: Step) -> Iterator["TrainedModel"]:
    """Load a model onto a GPU if there is one, and say what to do if it does not fit there."""
    try:
        yield TrainedModel(folder, step, "auto")
    except torch.OutOfMemoryError as error:
        raise ft.InputError(
            "the GPU has too little free memory. To use the CPU, set CUDA_VISIBLE_DEVICES=''"
        ) from error


class TrainedModel:
    """The unsharded model from one checkpoint of a run, with that run's config and tokenizer.

    Args:
        folder: A run's folder, or a checkpoint's folder inside it.
        step: The checkpoint's step. By default it is that folder's, or the newest audited one.
            With several, the model has the mean of their weights.
        device_type: `cpu`, `cuda`, or `auto` for a GPU if there is one.

    Attributes:
        steps: Those of its checkpoints.
        decisions: Those that the last of them was made under.
    """

    def __init__(self, folder: str, step: Step, device_type: str = "cpu") -> None:
        run = ft.RunDir(folder)
        if (run.path / "manifest.json").exists():  # it is RUN/checkpoints/step-N
            checkpoint = run.path.resolve()
            run = ft.RunDir(checkpoint.parent.parent)
            step = step or ft.Weights.at(str(checkpoint)).step
        if not run.environment_file.exists():
            raise ft.InputError(f"{folder} is not a run's folder; give that, and perhaps --step")
        self.run = run
        self.cfg = first_config(run)

        if run.tokenizer_file.exists():
            self.tokenizer = stored_tokenizer(run.tokenizer_file)
        else:  # older runs have no copy of their tokenizer
            self.tokenizer = corpora.open_for_reading(StoredRun.read(run))[1].tokenizer()
        self._parses_special_tokens = self.cfg.data.parse_special_tokens or any(
            source.parse_special_tokens for source in self.cfg.data.mix.values()
        )

        with torch.device("meta"):
            self.model: gpt.Model = self.cfg.model.build(self.tokenizer.vocab_size)
        self.model.set_end_of_text(self.tokenizer.end_of_text, self.tokenizer.begin_of_text)
        self.model.to_empty(device="cpu").eval().requires_grad_(False)
        # A checkpoint has no non-persistent buffers, so they are computed again.
        sharding.initialise(self.model.named_buffers(), self.model.init_tensor, self.cfg.seed)
        steps: Sequence[int | None] = step if isinstance(step, list) else [step]
        for count, each in enumerate(steps, start=1):  # a running mean needs no second model
            load = functools.partial(self._load, share=1 / count)
            manifest = ft.Weights.use(run, each, load, audited=True)
        self.device = torch.device(device.resolve(device_type))
        self.model.to(self.device)
        self.step = manifest.step
        self.steps = step if isinstance(step, list) else [self.step]
        self.decisions = manifest.decisions
        self._saved_values = manifest.values
        print_audit_note(run, self.step, was_named=step is not None)
        if step is None and self.step == run.progress().stored_step < (reached := run.saved_step()):
            print(f"warning: step {reached} is only in RAM; using {self.step}", file=sys.stderr)

    @property
    def name(self) -> str:
        """Such as `step 50`."""
        return scores.describe_steps(self.steps)

    def _load(self, weights: ft.Weights, share: float) -> Manifest:
        manifest = weights.manifest()
        weights.load_whole(self.model, share)
        return manifest

    def sample(self, prompt: str, tokens: int, temperature: float, seed: int) -> str:
        """Return the prompt, continued by `tokens` tokens. An empty prompt starts a document."""
        prompt_ids = self.tokenizer.encode([prompt], self._parses_special_tokens)[0].tolist()
        begin = list(self.tokenizer.begin_of_text)
        if prompt_ids[: len(begin)] != begin:
            prompt_ids = begin + prompt_ids
        new_ids = self._generate(prompt_ids, tokens, temperature, seed)
        return self.tokenizer.decode(prompt_ids + new_ids)

    def reply(self, message: str, tokens: int, temperature: float, seed: int) -> str:
        """Return the assistant's turn after a user's `message`, or its first `tokens` tokens."""
        template = self.chat_template()
        self.model.set_end_of_text(-1)  # in a conversation, that id may end each turn
        prompt_ids = template.prompt([{"role": "user", "content": message}])
        new_ids = self._generate(prompt_ids, tokens, temperature, seed)
        ends = template.end_of_turn, self.tokenizer.end_of_text
        return self.tokenizer.decode(list(itertools.takewhile(lambda i: i not in ends, new_ids)))

    def chat_template(self) -> ChatTemplate:
        """Return the template that the run was trained with, or else its tokenizer's."""
        text = self.run.chat_template() or own_template(self.tokenizer)
        if not text:
            raise ft.InputError(f"{self.run.path} has no chat template; tune it with data=chat")
        return ChatTemplate(text, self.tokenizer)

    def _generate(
        self, prompt_ids: list[int], tokens: int, temperature: float, seed: int
    ) -> list[int]:
        ft.seed_all(seed, "sample")
        return gpt.generate(
            self.model,
            torch.tensor(prompt_ids or [self.tokenizer.end_of_text], device=self.device),
            tokens,
            block_size=self.cfg.model.block_size,
            vocab_size=self.tokenizer.vocab_size,
            temperature=temperature,
            use_cache=True,
        )

    def validate(self, sequences: int, overrides: Sequence[str]) -> tuple[dict[str, float], int]:
        """Return the run's validation metrics, and the number of tokens that they cover.

        Args:
            sequences: The most held-out sequences to take from each source.
            overrides: `data.*` keys that say where the run's data is now.
        """
        cfg, corpus = corpora.open_for_reading(StoredRun.read(self.run), overrides)
        stream = data.stream_of(corpus, cfg.data, cfg.model.block_size, cfg.seed)
        saved = self._saved_values  # it has a mixture's weights at this step
        stream.load_state_dict({key: saved[f"stream.{key}"] for key in stream.state_dict()})
        held_out = stream.validation(sequences, self.cfg.train.micro_batch)
        if not held_out:
            raise data.CorpusError("this run held no tokens out; give --text")
        batches = [held_out.batch(number) for number in range(len(held_out))]
        losses = [self._loss_of(batch) for batch in batches]
        return held_out.metrics(losses), sum(map(data.count_targets, batches))

    def text_batches(
        self, path: str, file_format: str, field: str, sequences: int
    ) -> list[data.Batch]:
        """Tokenize other files with the run's tokenizer, and return up to `sequences` sequences."""
        with tempfile.TemporaryDirectory(prefix="ftgpt-eval-") as scratch:
            # Only under its own name does the byte tokenizer accept invalid UTF-8.
            is_byte = isinstance(self.tokenizer, ByteTokenizer)
            tokenizer = "byte" if is_byte else str(self.run.tokenizer_file)
            config = data.DataConfig(
                "text",
                path,
                file_format,
                field=field,
                tokenizer=tokenizer,
                cache_dir=scratch,
                parse_special_tokens=self._parses_special_tokens,
            )
            corpus = data.prepare(config, tokenizer_json=self.tokenizer.to_json())
            if corpus.tokens < 2:
                raise data.CorpusError(f"{path} has no token to predict")
            length = min(self.cfg.model.block_size, corpus.tokens - 1)
            return data.spread(corpus, 0, length, sequences, self.cfg.train.micro_batch)

    def loss(self, batches: list[data.Batch]) -> float:
        """Return the mean loss per token."""
        losses = [self._loss_of(batch) for batch in batches]
        return statistics.fmean(losses, weights=list(map(data.count_targets, batches)))

    def _loss_of(self, batch: data.Batch) -> float:
        return float(self.model.loss_of(*(tensor.to(self.device) for tensor in batch)))

    def export(self, folder: Path, dtype: torch.dtype) -> None:
        """Write the model in `dtype`, with its tokenizer, for `transformers`.

        If that is refused or fails, the folders that this call has made are removed again.
        """
        new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self._export_into(folder, dtype)
        except BaseException:
            for path in new_folders:
                with contextlib.suppress(OSError):  # it is not empty
                    path.rmdir()
            raise

    def _configs_of_export(self) -> HubConfigs:
        """The tokenizer's, with the template that the run was trained with, and its stop id."""
        configs = self.tokenizer.hub_configs()
        if not (text := self.run.chat_template()):
            return configs
        stops = configs.get("generation_config.json", {}).get("eos_token_id")
        stops = stops if isinstance(stops, list) else [self.tokenizer.end_of_text]
        stops = list(dict.fromkeys([*stops, self.chat_template().end_of_turn]))
        changes = {
            "tokenizer_config.json": {"chat_template": text},
            "generation_config.json": {"eos_token_id": stops},
        }
        return merged(configs, changes)

    def _export_into(self, folder: Path, dtype: torch.dtype) -> None:
        tokenizer = self.tokenizer
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
            partial = Path(name)
            gpt.export(
                self.model,
                tokenizer.vocab_size,
                tokenizer.to_hub(),
                tokenizer.end_of_text,
                partial,
                dtype=dtype,
                configs=self._configs_of_export(),
            )
            # Move config.json last. Without it, nothing can load an incomplete export as a model.
            for file in sorted(partial.iterdir(), key=lambda file: file.name == "config.json"):
                file.rename(folder / file.name)
