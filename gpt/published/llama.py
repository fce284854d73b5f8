"""`LlamaForCausalLM`, as `transformers` defines it."""

from typing import Any, ClassVar

from gpt.base import ModelError
from gpt.published.config import Positive, PublishedConfig, Shapes, Size


class PublishedLlama(PublishedConfig):
    model_type: ClassVar[str] = "llama"
    class_names: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel")
    ignored: ClassVar[str] = "pretraining_tp"  # it changes only the rounding
    neutral: ClassVar[dict[str, Any]] = {
        "partial_rotary_factor": 1,
        "rope_interleaved": False,
        "rope_traditional": False,
        "bias": False,
    }

    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    # Version 4 writes the first two of these. Version 5 puts both into the third.
    rope_theta: Positive | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    def rope(self) -> dict[str, Any]:
        """The rotary positions, as version 5's `rope_parameters`.

        Two values for one setting are refused, since the versions would choose different ones.
        """
        given = [self.rope_scaling, self.rope_parameters]
        completed = [self._completed(parameters) for parameters in given if parameters]
        if len(completed) == 2 and completed[0] != completed[1]:
            raise ModelError("its rope_scaling and its rope_parameters disagree")
        return completed[0] if completed else self._completed({})

    def _completed(self, parameters: dict[str, Any]) -> dict[str, Any]:
        rope = {key: value for key, value in parameters.items() if value is not None}
        older_type = rope.pop("type", None)
        rope_type = rope.setdefault("rope_type", older_type or "default")
        if older_type not in (None, rope_type):
            raise ModelError(f"it has both rope_type={rope_type!r} and type={older_type!r}")
        theta = rope.setdefault("rope_theta", self.rope_theta or 10000.0)
        if self.rope_theta not in (None, theta):
            raise ModelError(f"it has both rope_theta={self.rope_theta} and rope_theta={theta}")
        if rope_type == "llama3":
            rope.setdefault("original_max_position_embeddings", self.max_position_embeddings)
        if rope_type == "linear":
            rope.pop("original_max_position_embeddings", None)  # only a note, for this type
        if rope.get("partial_rotary_factor") == 1:
            del rope["partial_rotary_factor"]
        return rope

    def tensor_shapes(self) -> Shapes:
        width = self.hidden_size
        head_dim = self.head_dim or width // self.num_attention_heads
        queries = self.num_attention_heads * head_dim
        keys = (self.num_key_value_heads or self.num_attention_heads) * head_dim
        block: Shapes = {
            "input_layernorm": (width,),
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "post_attention_layernorm": (width,),
            "mlp.gate_proj": (self.intermediate_size, width),
            "mlp.up_proj": (self.intermediate_size, width),
            "mlp.down_proj": (width, self.intermediate_size),
        }
        has_bias = {"self_attn": self.attention_bias, "mlp": self.mlp_bias}
        shapes: Shapes = {
            "model.embed_tokens.weight": (self.vocab_size, width),
            "model.norm.weight": (width,),
        }
        for layer in range(self.num_hidden_layers):
            for name, shape in block.items():
                shapes[f"model.layers.{layer}.{name}.weight"] = shape
                if has_bias.get(name.partition(".")[0]):
                    shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
        if not self.tie_word_embeddings:
            shapes["lm_head.weight"] = (self.vocab_size, width)
        return shapes
