"""The keys of `model=transformers`. Its model is in gpt/wrapped/."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch

from gpt.base import Model, ModelConfig, ModelError


@dataclass
class TransformersConfig(ModelConfig):
    """Any causal language model of `transformers`.

    Args:
        type: Its `model_type`, such as `qwen3`.
        config: Values for the keys of that type's config class.
        published: A published model's `config.json`, as text. `run.init_from` sets it.
    """

    supports_document_mask = True  # `check` tries it out
    splits_width_among_heads = False
    libraries = ("transformers",)

    arch: str = "transformers"
    type: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    published: str | None = None

    def library_config(self, vocab_size: int | None) -> Any:
        from gpt.wrapped.config import library_config

        ours = dataclasses.replace(self, vocab_size=self.vocab_size or vocab_size)
        return library_config(ours, str(self.type), self.published, self.config)

    def build(self, vocab_size: int) -> Model:
        from gpt.wrapped.model import Wrapped

        return Wrapped(self, self.library_config(vocab_size))

    def modules(self) -> list[str]:
        from gpt.wrapped.config import model_class

        return ["gpt.wrapped.model", model_class(str(self.type)).__module__]

    def problems(self) -> Iterator[str]:
        if not self.type:
            yield "model=transformers needs model.type, such as qwen3, or run.init_from=hf:NAME"
            return
        try:
            self.library_config(None)
        except ModelError as error:
            yield str(error)

    def check(self, vocab_size: int, dtype: torch.dtype) -> list[str]:
        from gpt.wrapped import probes

        return probes.check(self, self.library_config(vocab_size), dtype)

    def published_weights(self, files: Mapping[str, Path]) -> Any:
        from gpt.wrapped.weights import PublishedWeights

        return PublishedWeights(self.library_config(None), files)

    @classmethod
    def from_hub(cls, published: Mapping[str, Any]) -> Self:
        from gpt.wrapped.config import read_published

        return cls(**read_published(published))
