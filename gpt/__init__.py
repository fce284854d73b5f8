"""Models, as plain single-device PyTorch. They know nothing of ranks, sharding or faults."""

from gpt.base import Model, ModelConfig, ModelError
from gpt.exporting import export
from gpt.hub import Pretrained
from gpt.models import architectures
from gpt.models.gpt2 import GPT, GPTConfig
from gpt.sample import generate

__all__ = [
    "GPT",
    "GPTConfig",
    "Model",
    "ModelConfig",
    "ModelError",
    "Pretrained",
    "architectures",
    "export",
    "generate",
]
