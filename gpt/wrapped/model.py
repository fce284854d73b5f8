"""The `gpt.Model` around a model of `transformers`."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from gpt.base import Model, ModelConfig, ModelError, some_of
from gpt.loss import Compiler, plain_loss
from gpt.wrapped import experts, internals, stand_in, weights
from gpt.wrapped.config import explaining, without_weights
from gpt.wrapped.weights import PREFIX


class Wrapped(Model):
    """A model of `transformers`, on the meta device.

    Attributes:
        lm: The library's model.
    """

    def __init__(self, config: ModelConfig, library_config: PreTrainedConfig) -> None:
        super().__init__()
        self.config = config
        self.library_config = library_config
        self.lm = without_weights(library_config)
        self._balance_weight = experts.balance_weight(self.lm)
        self._fuses_head = False
        self.register_state_dict_post_hook(_drop_tied_copies)

    def blocks(self) -> Sequence[nn.Module]:
        return list(weights.blocks_of(self.lm).values())

    def experts(self) -> Sequence[Tensor]:
        return experts.stacked_weights(self.lm)

    def init_tensor(self, name: str, tensor: Tensor) -> None:
        weights.draw(self._twin(), name.removeprefix(PREFIX), tensor)

    @functools.cached_property
    def _twin(self) -> Callable[[], PreTrainedModel]:
        """A function that returns the twin. As an attribute, the twin would be a submodule."""
        return functools.cache(functools.partial(without_weights, self.library_config))

    def saved_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self.state_dict(keep_vars=True).items())

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """Give the tensors memory. torch would leave tied weights untied."""
        super().to_empty(device=device, recurse=recurse)
        self.lm.tie_weights(recompute_mapping=False)
        return self

    def fuse_loss(self, compiler: Compiler) -> None:
        super().fuse_loss(compiler)
        self._fuses_head = stand_in.has_plain_head(self.library_config)

    def logits(self, tokens: Tensor) -> Tensor:
        return self._call(tokens).logits

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """As for any model. In training, the loss has a mixture of experts' balance loss too."""
        result = super().forward(tokens, targets)
        if targets is None or self._balance_weight is None or "balance_loss" not in self.metrics:
            return result
        balance_loss = self.metrics["balance_loss"]
        self.metrics = {**self.metrics, "balance_loss": balance_loss.detach()}
        return result + self._balance_weight * balance_loss

    def _loss(self, tokens: Tensor, targets: Tensor, with_z: bool) -> Tensor:
        is_balanced = self.training and self._balance_weight is not None
        options = {"output_router_logits": True} if is_balanced else {}
        if self._fused_loss and self._fuses_head:
            with stand_in.head_left_out(self.lm) as hidden:
                outputs = self._call(tokens, **options)
            weight = self.lm.get_output_embeddings().weight
            loss = self._fused_loss.of_hidden(hidden[0], _unchanged, weight, targets, with_z)
        else:
            outputs = self._call(tokens, **options)
            of_logits = self._fused_loss.of_logits if self._fused_loss else plain_loss
            loss = of_logits(outputs.logits, targets, with_z)
        # Some types have a weight for that loss, and do not compute it.
        if is_balanced and getattr(outputs, "aux_loss", None) is not None:
            load = experts.load(outputs.router_logits, self.library_config)
            self.metrics = {"balance_loss": outputs.aux_loss, "load": load}
        return loss

    def _call(self, tokens: Tensor, **options: Any) -> Any:
        if self.config.document_mask:  # the library ends attention where the positions start again
            options["position_ids"] = self.document_positions(tokens)
        return self.lm(input_ids=tokens, use_cache=False, **options)

    def continue_with_cache(
        self, context: Tensor, most: int, choose: Callable[[Tensor], Tensor]
    ) -> Tensor:
        if not self.lm.can_generate():
            return super().continue_with_cache(context, most, choose)
        document_end = None
        if self.config.document_mask:  # a cache holds one document
            context = context[-1 - int(self.document_positions(context[None])[0, -1]) :]
            document_end = self._end_of_text
            if context[-1] == document_end:
                most = 1

        def force_choice(_tokens: Tensor, logits: Tensor) -> Tensor:
            return F.one_hot(choose(logits[0]), logits.size(1)).to(logits)

        settings = transformers.GenerationConfig(max_new_tokens=most, eos_token_id=document_end)
        self.lm.generation_config = settings  # or the type's special ids would fill its gaps
        with internals.collected_warnings():
            tokens = self.lm.generate(  # type: ignore[operator]
                context[None],
                attention_mask=torch.ones_like(context[None]),
                logits_processor=[force_choice],
            )
        return tokens[0, len(context) :]

    def flops_per_token(self, vocab_size: int) -> int:
        config = self.config
        head_size = vars(self.library_config).get("head_dim") or config.n_embd // config.n_head
        extra_width = config.n_head * head_size - config.n_embd
        extra = 12 * config.n_layer * extra_width * config.block_size
        idle = experts.idle_weights(self.lm)
        return super().flops_per_token(vocab_size) + extra - 6 * idle

    def save(self, folder: Path, dtype: torch.dtype | None) -> dict[str, Any]:
        """Write the weights and return the `config.json`, unless they load as another model."""
        state = {
            name: tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
            for name, tensor in self.state_dict().items()
        }
        state = {name.removeprefix(PREFIX): tensor for name, tensor in state.items()}
        kind = self.library_config.model_type
        with internals.collected_warnings():
            self.lm.save_pretrained(folder, state_dict=dict(state))
            with explaining(f"transformers cannot load the {kind} that it has saved"):
                loaded = type(self.lm).from_pretrained(folder, dtype=dtype).state_dict()
        if changed := [name for name in state if not loaded[name].equal(state[name])]:
            raise ModelError(f"transformers does not load {some_of(changed)} as it saves them")
        return json.loads((folder / "config.json").read_bytes())


def _unchanged(hidden: Tensor) -> Tensor:
    return hidden


def _drop_tied_copies(model: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """Keep only the first name of a tied weight, so that a checkpoint holds it once."""
    first_names = dict(model.named_parameters())
    for name, _ in model.named_parameters(remove_duplicate=False):
        if name not in first_names:
            del state[prefix + name]
