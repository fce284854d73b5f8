"""`GPT2LMHeadModel`, as `transformers` defines it."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from gpt.published.config import Positive, PublishedConfig, Shapes, Size

# Other names of the same keys. If a file has both, `transformers` takes the name on the left.
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


class PublishedGPT2(PublishedConfig):
    model_type: ClassVar[str] = "gpt2"
    class_names: ClassVar[tuple[str, ...]] = ("GPT2LMHeadModel", "GPT2Model")
    # `summary_*` is for a second head, and `reorder_and_upcast_attn` changes only the rounding.
    ignored: ClassVar[str] = "n_ctx predict_special_tokens summary_* reorder_and_upcast_attn"
    neutral: ClassVar[dict[str, Any]] = {"n_special": 0}

    vocab_size: Size = 50257
    n_positions: Size = 1024
    n_embd: Size = 768
    n_layer: Size = 12
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    @classmethod
    def read(cls, published: Mapping[str, Any]) -> Self:
        values = dict(published)
        for alias, key in _ALIASES.items():
            if alias in values:
                values[key] = values.pop(alias)
        return super().read(values)

    def tensor_shapes(self) -> Shapes:
        width = self.n_embd
        inner = self.n_inner or 4 * width
        block: Shapes = {
            "ln_1": (width,),
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (width, inner),
            "mlp.c_proj": (inner, width),
        }
        shapes: Shapes = {
            "transformer.wte.weight": (self.vocab_size, width),
            "transformer.wpe.weight": (self.n_positions, width),
            "transformer.ln_f.weight": (width,),
            "transformer.ln_f.bias": (width,),
        }
        for layer in range(self.n_layer):
            for name, shape in block.items():
                shapes[f"transformer.h.{layer}.{name}.weight"] = shape
                shapes[f"transformer.h.{layer}.{name}.bias"] = shape[-1:]
        if not self.tie_word_embeddings:
            shapes["lm_head.weight"] = (self.vocab_size, width)
        return shapes
