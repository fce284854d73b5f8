"""Loads a run's model into one process on the CPU, to sample from it, evaluate it or export it."""

import argparse
import contextlib
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

import data
import ft
import gpt
from data.tokenizer import ByteTokenizer, stored_tokenizer
from ft.checkpoint.format.manifest import Manifest
from ft.parallel import sharding
from ftgpt import corpora
from ftgpt.stored_run import StoredRun, first_config

Batches = list[tuple[Tensor, Tensor]]  # inputs and targets


def parser(description: str) -> argparse.ArgumentParser:
    """Return a parser with the two arguments that choose a `TrainedModel`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("run", help="a run's folder, or a checkpoint's folder inside it")
    parser.add_argument(
        "--step", type=int, help="the checkpoint's step; by default the newest in storage"
    )
    return parser


class TrainedModel:
    """The unsharded model from one checkpoint of a run, with that run's config and tokenizer.

    Args:
        folder: A run's folder, or a checkpoint's folder inside it.
        step: The checkpoint's step. By default it is that folder's, or the newest in storage.
    """

    def __init__(self, folder: str, step: int | None) -> None:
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
        manifest = ft.Weights.use(run, step, self._load)
        self.step = manifest.step
        self._saved_values = manifest.values
        if step is None and (reached := run.saved_step()) > self.step:
            print(f"warning: step {reached} is only in RAM; using {self.step}", file=sys.stderr)

    def _load(self, weights: ft.Weights) -> Manifest:
        manifest = weights.manifest()
        weights.load_whole(self.model)
        return manifest

    def sample(self, prompt: str, tokens: int, temperature: float, seed: int) -> str:
        """Return the prompt, continued by `tokens` tokens. An empty prompt starts a document."""
        prompt_ids = self.tokenizer.encode([prompt], self._parses_special_tokens)[0].tolist()
        begin = list(self.tokenizer.begin_of_text)
        if prompt_ids[: len(begin)] != begin:
            prompt_ids = begin + prompt_ids
        ft.seed_all(seed, "sample")
        new_ids = gpt.generate(
            self.model,
            torch.tensor(prompt_ids or [self.tokenizer.end_of_text]),
            tokens,
            block_size=self.cfg.model.block_size,
            vocab_size=self.tokenizer.vocab_size,
            temperature=temperature,
        )
        return self.tokenizer.decode(prompt_ids + new_ids)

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
        losses = [float(self.model(*held_out.batch(number))) for number in range(len(held_out))]
        return held_out.metrics(losses), held_out.sequences * cfg.model.block_size

    def text_batches(self, path: str, file_format: str, field: str, sequences: int) -> Batches:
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

    def loss(self, batches: Batches) -> float:
        """Return the mean loss per token."""
        losses = [float(self.model(inputs, targets)) for inputs, targets in batches]
        return statistics.fmean(losses, weights=[targets.numel() for _, targets in batches])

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
                configs=tokenizer.hub_configs(),
            )
            # Move config.json last. Without it, nothing can load an incomplete export as a model.
            for file in sorted(partial.iterdir(), key=lambda file: file.name == "config.json"):
                file.rename(folder / file.name)
