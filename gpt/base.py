"""What the trainer needs from an architecture.

To train, a model needs `build`, `blocks`, `init_tensor`, and either `logits` or both `hidden` and
`head`. The other methods refine estimates, or convert to and from Hugging Face's formats.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ft.base.errors import InputError
from gpt import documents
from gpt.loss import Compiler, FusedLoss, plain_loss

Weights = dict[str, Tensor]


class ModelError(InputError):
    """A model cannot be read or written as the user asked. The message names the cause."""


class MissingTensorError(ModelError):
    """A published model's files lack a tensor that was asked for."""


@dataclass
class ModelConfig:
    """The keys that every architecture has. A subclass adds its own.

    Args:
        n_layer: The number of blocks.
        n_head: The attention heads in a block.
        n_embd: The width of the residual stream.
        block_size: The tokens in a sequence.
        vocab_size: The rows of the embedding. By default there is one for each id of the tokenizer.
        dropout: The probability of dropout.
        arch: The architecture's name, which is also its `model_type` on the Hub, if it has one.
        document_mask: Whether attention stops at the end-of-text id.
        mask_shows_bos: Whether a document sees its BOS if that is the end-of-text id too. It is
            false in the runs of earlier releases, which keep their bits.
    """

    # Whether the model obeys `document_mask`. Each subclass must say so itself, because it may
    # build a model with other attention than its parent's.
    supports_document_mask: ClassVar[bool] = False
    splits_width_among_heads: ClassVar[bool] = True  # so `n_head` must divide `n_embd`
    libraries: ClassVar[tuple[str, ...]] = ()  # besides torch, whose versions the bits depend on
    # The keys that `to_hub` writes, and the keys and buffers without which the logits are the same.
    # An export as GPT-2 or Llama refuses any other, because `transformers` would leave it out.
    exportable: ClassVar[frozenset[str]] = frozenset(
        {"arch", "n_layer", "n_head", "n_embd", "block_size", "vocab_size"}
        | {"dropout", "document_mask", "mask_shows_bos"}
    )

    n_layer: int = 4
    n_head: int = 4
    n_embd: int = 128
    block_size: int = 64
    vocab_size: int | None = None
    dropout: float = 0.0
    arch: str = "gpt2"
    document_mask: bool = field(default=False, kw_only=True)
    mask_shows_bos: bool = field(default=True, kw_only=True)

    def build(self, vocab_size: int) -> "Model":
        """Make the model, for a tokenizer with `vocab_size` ids."""
        raise NotImplementedError

    def problems(self) -> Iterator[str]:
        """Yield a message for each reason why no model can be built from these values."""
        yield from ()

    def check(self, vocab_size: int, dtype: torch.dtype) -> list[str]:
        """Raise ModelError if passes in `dtype` could not train the model. Return any warnings.

        Only a run's first launch calls this, so it may be slower than `problems`.
        """
        return []

    def modules(self) -> list[str]:
        """The modules that `build` imports. A launch imports them once, for all its workers."""
        return []

    def check_document_mask(self) -> None:
        """Raise ModelError if `document_mask` is set, and this architecture would ignore it."""
        if self.document_mask and not vars(type(self)).get("supports_document_mask"):
            raise ModelError(
                f"model.arch={self.arch} does not support model.document_mask=true. "
                "Leave that key out, or add the support as docs/forking.md describes"
            )

    def check_packing(self) -> None:
        """Raise ModelError if this architecture would let packed conversations see one another."""
        if not vars(type(self)).get("supports_document_mask"):
            raise ModelError(
                f"model.arch={self.arch} cannot keep packed conversations apart, as it does not "
                "support model.document_mask. docs/forking.md describes how to add that"
            )

    def to_hub(self, vocab_size: int) -> dict[str, Any]:
        """The `config.json` that `transformers` needs for this model."""
        raise ModelError(f"model.arch={self.arch} has no to_hub, so it cannot be exported")

    @classmethod
    def from_hub(cls, published: Mapping[str, Any]) -> Self:
        """The config for a published model's `config.json`."""
        raise ModelError(f"model.arch={cls.arch} has no from_hub, so it cannot be imported")


class Model(nn.Module):
    """A language model. It is built on the meta device, and `init_tensor` gives it its values.

    Attributes:
        metrics: Further numbers from the last training pass, for the log.
        z_loss_weight: In training, the loss has this multiple of the logits' squared log-sum-exp.
    """

    config: ModelConfig
    metrics: Mapping[str, Tensor] = MappingProxyType({})
    z_loss_weight = 0.0
    _fused_loss: FusedLoss | None = None
    _packed_positions: Tensor | None = None  # during `loss_of`
    _end_of_text: int | None = None
    _end_is_bos = False

    def blocks(self) -> Sequence[nn.Module]:
        """The modules that FSDP gathers, and `torch.compile` compiles, one at a time."""
        raise NotImplementedError

    def experts(self) -> Sequence[Tensor]:
        """The parameters that hold one matrix for each expert, which Muon takes one at a time."""
        return []

    def hidden(self, tokens: Tensor) -> Tensor:
        """The output of the last block."""
        raise NotImplementedError

    def head(self) -> tuple[nn.Module, Tensor]:
        """The final norm, and the weight that turns its output into logits."""
        raise NotImplementedError

    def logits(self, tokens: Tensor) -> Tensor:
        norm, weight = self.head()
        return F.linear(norm(self.hidden(tokens)), weight)

    def init_tensor(self, name: str, tensor: Tensor) -> None:
        """Fill one whole parameter or buffer, using torch's global generator."""
        raise NotImplementedError

    def fuse_loss(self, compiler: Compiler) -> None:
        """Compute the loss with `gpt.loss.FusedLoss` from now on."""
        self._fused_loss = FusedLoss(compiler)

    def set_end_of_text(self, token_id: int, begin_of_text: Sequence[int] = ()) -> None:
        """Say which id ends a document, and which begin one. `config.document_mask` needs this."""
        self.config.check_document_mask()
        self._end_of_text = token_id
        self._end_is_bos = self.config.mask_shows_bos and token_id in begin_of_text

    def document_positions(self, tokens: Tensor) -> Tensor:
        """Each token's position in its document, from which `gpt.documents` makes the mask."""
        if self._packed_positions is not None:
            return self._packed_positions
        if self._end_of_text is None:
            raise ModelError("model.document_mask=true needs a call of model.set_end_of_text()")
        return documents.positions(tokens, self._end_of_text, self._end_is_bos)

    def loss_of(self, tokens: Tensor, targets: Tensor, positions: Tensor | None = None) -> Tensor:
        """Return the mean loss of a batch from `data`.

        A batch with packed conversations has their `positions`. They are then kept apart, as
        documents are under `document_mask`. A sequence of text in that batch has -1 for each.
        """
        if positions is None:
            return self(tokens, targets)
        config = self.config
        if config.document_mask:
            of_text = self.document_positions(tokens)
        else:
            of_text = torch.arange(tokens.size(1), device=tokens.device)
        self._packed_positions = torch.where(positions < 0, of_text, positions)
        self.config = replace(config, document_mask=True)
        try:
            return self(tokens, targets)
        finally:
            self.config = config
            self._packed_positions = None

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """Return the mean loss per token if `targets` are given, and otherwise the logits."""
        if targets is None:
            return self.logits(tokens).float()
        self.metrics = {}
        with_z = self.training and self.z_loss_weight > 0
        loss = self._loss(tokens, targets, with_z)
        if not with_z:
            return loss
        self.metrics = {**self.metrics, "z_loss": loss[1].detach()}
        return loss[0] + self.z_loss_weight * loss[1]

    def _loss(self, tokens: Tensor, targets: Tensor, with_z: bool) -> Tensor:
        """The loss in the form that `plain_loss` gives."""
        if not self._fused_loss:
            return plain_loss(self.logits(tokens), targets, with_z)
        # A subclass's own `logits` may do more than apply the head, so it must not be bypassed.
        if type(self).logits is not Model.logits:
            return self._fused_loss.of_logits(self.logits(tokens), targets, with_z)
        norm, weight = self.head()
        return self._fused_loss.of_hidden(self.hidden(tokens), norm, weight, targets, with_z)

    def continue_with_cache(
        self, context: Tensor, most: int, choose: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Return from 1 to `most` tokens that follow `context`. The model must not be sharded.

        `choose` picks each from its logits. A model with no key-value cache returns just one.
        """
        return choose(self(context[None])[0, -1])

    def flops_per_token(self, vocab_size: int) -> int:
        """The FLOPs of a forward and a backward pass: 6 per matrix weight, plus attention's."""
        config = self.config
        matrices = [p for block in self.blocks() for p in block.parameters() if p.dim() > 1]
        head = (config.vocab_size or vocab_size) * config.n_embd
        attention = 12 * config.n_layer * config.n_embd * config.block_size
        return 6 * (sum(p.numel() for p in matrices) + head) + attention

    def activations_per_token(self) -> int:
        """Roughly how many values the blocks keep for the backward pass."""
        return 17 * self.config.n_layer * self.config.n_embd

    def loss_activations_per_token(self, vocab_size: int) -> int:
        """Roughly how many values the loss needs at its peak, counting an fp32 value as two.

        The fused loss holds the logits and their gradient. The plain one holds three fp32 tensors.
        """
        copies = 2 if self._fused_loss else 6
        return copies * (self.config.vocab_size or vocab_size)

    def saved_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors that a published model's files must fill."""
        return self.named_parameters()

    def weights_to_hub(self) -> Weights:
        """The weights, named and shaped as `transformers` has them."""
        return dict(self.state_dict())

    def weight_from_hub(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        """The value of one parameter, given a way to read published tensors by their names."""
        return read(name)

    def is_redundant_on_hub(self, name: str, read: Callable[[str], Tensor]) -> bool:
        """Whether a published tensor that no parameter takes can be left out without a change."""
        return False


def read_tied(embedding: str, read: Callable[[str], Tensor]) -> Tensor:
    """Read an embedding that is also the head. Some tools store it only under the head's name."""
    try:
        return read(embedding)
    except MissingTensorError as error:
        try:
            return read("lm_head.weight")
        except MissingTensorError:
            raise error from None


def check_tied(embedding: str, read: Callable[[str], Tensor]) -> None:
    """Refuse a stored head that should be a copy of the embedding, and is not."""
    if not read("lm_head.weight").equal(read(embedding)):
        raise ModelError(f"it has tie_word_embeddings, but lm_head.weight is not {embedding}")


def merged(base: Any, changes: Any) -> Any:
    """Return `changes`. But of two dicts, keep the keys that only `base` has, at any depth."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}


def some_of(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    shown = ", ".join(names[:4])
    return f"{shown} and {len(names) - 4} more" if len(names) > 4 else shown


def require(published: Mapping[str, Any], key: str, *supported: Any) -> None:
    """Refuse a published option that the model lacks, since the logits would be wrong."""
    if published.get(key) not in (None, *supported):
        raise ModelError(f"it has {key}={published[key]!r}, which ftgpt's model does not support")
