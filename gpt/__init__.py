"""Models, as plain single-device PyTorch. They know nothing of ranks, sharding or faults."""

from gpt.model import GPT, GPTConfig
from gpt.sample import generate

__all__ = ["GPT", "GPTConfig", "generate"]
