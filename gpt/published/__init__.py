"""The architectures as `transformers` 4 and 5 define them: their config keys and their tensors.

Imports and exports are checked against these files. They describe `transformers`, so a fork that
changes a model in gpt/models/ leaves them as they are.
"""

from gpt.published.config import PublishedConfig
from gpt.published.gpt2 import PublishedGPT2
from gpt.published.llama import PublishedLlama

__all__ = ["PublishedConfig", "PublishedGPT2", "PublishedLlama"]
