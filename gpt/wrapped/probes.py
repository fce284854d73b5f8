"""Finds out whether a model of `transformers` can be trained as asked, by running a stand-in.

The library has over a hundred families, and each ignores in silence the arguments that it does not
know. So we do not trust what a family declares, and keep no list of families.
"""

import functools

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ft.base.errors import InputError
from gpt.base import ModelConfig, ModelError, some_of
from gpt.wrapped import experts, internals, stand_in
from gpt.wrapped.config import explaining, without_weights
from gpt.wrapped.model import Wrapped
from gpt.wrapped.weights import PREFIX

_TOKENS = 12
_END_OF_TEXT = 2
_ROUNDING = 1e-4  # as a share of the largest logit


def check(ours: ModelConfig, config: PreTrainedConfig, dtype: torch.dtype) -> list[str]:
    """Raise `ModelError` if the model cannot be trained. Otherwise return any warnings.

    Args:
        ours: The keys that every architecture has.
        config: The library's config.
        dtype: The precision of the run's passes.
    """
    config = stand_in.small_vocabulary(config)
    try:
        with torch.random.fork_rng(devices=[]), internals.collected_warnings():
            torch.default_generator.manual_seed(0)
            with explaining("a trial pass fails"):
                return _check(Wrapped(ours, config), dtype)
    except InputError as error:
        raise ModelError(f"cannot train this {config.model_type}: {error}") from error


def _check(model: Wrapped, dtype: torch.dtype) -> list[str]:
    config = model.library_config
    stand_in.fill(model.lm, without_weights(config))
    model.set_end_of_text(_END_OF_TEXT)
    length = min(_TOKENS, model.config.block_size)
    tokens = torch.randint(config.vocab_size, (2, length)).clamp(min=_END_OF_TEXT + 1)
    if not model.blocks():
        raise ModelError("it has no list of layers to shard")

    _check_evaluation(model.eval(), tokens)
    _check_causal(model, tokens)
    if model.config.document_mask:
        _check_document_mask(model, tokens)
    if model.experts() or hasattr(config, "output_router_logits"):
        _check_balance_loss(model, tokens)
    with explaining(f"a trial pass in {dtype} fails"):
        _check_training_pass(model.train(), tokens, dtype)
    model.flops_per_token(config.vocab_size)
    if model.experts() and not model.metrics:
        return [f"transformers has no balance loss for a {config.model_type}, so none is used"]
    return []


def _are_close(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() <= _ROUNDING * second.abs().max())


@torch.no_grad()
def _check_evaluation(model: Wrapped, tokens: Tensor) -> None:
    """A pass must change no weight, and no buffer, even at the last positions of the context."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    before = {name: (tensor, tensor._version) for name, tensor in tensors}
    last = model.config.block_size
    positions = torch.arange(last - tokens.size(1), last).expand_as(tokens)
    has_rotary = getattr(model.library_config, "rope_parameters", None)
    model.lm(input_ids=tokens, use_cache=False, **{"position_ids": positions} if has_rotary else {})
    for name, tensor in *model.named_parameters(), *model.named_buffers():
        old, version = before.get(name, (tensor, tensor._version))
        if tensor._version != version if tensor is old else not tensor.equal(old):
            if isinstance(tensor, torch.nn.Parameter):
                raise ModelError("it changes its weights in an evaluation")
            raise ModelError(
                f"it changes its buffer {name.removeprefix(PREFIX)} as it runs. For rotary "
                "settings that depend on the length, a lower model.block_size avoids that"
            )


@torch.no_grad()
def _check_causal(model: Wrapped, tokens: Tensor) -> None:
    logits = model(tokens)
    expected = [*tokens.shape, model.library_config.vocab_size]
    if [*logits.shape] != expected or not logits.isfinite().all():
        raise ModelError(f"its logits are not {expected} finite numbers")
    half = (tokens.size(1) + 1) // 2
    other_ending = torch.cat([tokens[:, :half], tokens.flip(0)[:, half:]], 1)
    if not _are_close(model(other_ending)[:, :half], logits[:, :half]):
        advice = ". Set model.config.is_decoder=true"
        is_encoder = getattr(model.library_config, "is_decoder", None) is False
        raise ModelError("it sees the tokens that it is to predict" + advice * is_encoder)


@torch.no_grad()
def _check_document_mask(model: Wrapped, tokens: Tensor) -> None:
    half = tokens.size(1) // 2
    packed = tokens.clone()
    packed[:, half - 1] = _END_OF_TEXT
    alone = model.lm(input_ids=tokens[:, half:], use_cache=False).logits
    if not _are_close(model(packed)[:, half:], alone):
        raise ModelError(
            "it does not keep documents apart, which model.document_mask=true and packed "
            "conversations need"
        )


@torch.no_grad()
def _check_balance_loss(model: Wrapped, tokens: Tensor) -> None:
    """The library adds that loss only to a cross-entropy of its own, which cannot be fused."""
    call = functools.partial(model.lm, input_ids=tokens, labels=tokens, use_cache=False)
    ours, theirs = call(output_router_logits=False).loss, call(output_router_logits=True)
    if getattr(theirs, "aux_loss", None) is not None:
        ours = ours + (experts.balance_weight(model.lm) or 0) * theirs.aux_loss
    if not _are_close(ours, theirs.loss):
        raise ModelError("its loss has other terms than the cross-entropy and the balance loss")


def _check_training_pass(model: Wrapped, tokens: Tensor, dtype: torch.dtype) -> None:
    """The ordered sum needs a gradient for each weight in every pass, and buffers that stay."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    converted: dict[int, Tensor] = {}  # so that the weights still share their memory
    unused: dict[Tensor, str] = {}
    for name, weight in model.named_parameters():
        if weight.data_ptr() not in converted:
            converted[weight.data_ptr()] = weight.detach().to(dtype)
        weight.data = converted[weight.data_ptr()]
        if weight.requires_grad:
            unused[weight] = name.removeprefix(PREFIX)
            weight.register_post_accumulate_grad_hook(lambda used: _forget(used, unused))
    one_token = tokens[:1, :1].expand(1, tokens.size(1))  # it meets few experts
    model(one_token, one_token).backward()
    if unused:
        raise ModelError(f"a pass does not reach {some_of([*unused.values()])}")
    if changed := [name for name, old in buffers.items() if not model.get_buffer(name).equal(old)]:
        raise ModelError(f"it changes its buffer {changed[0].removeprefix(PREFIX)} as it runs")


def _forget(weight: Tensor, unused: dict[Tensor, str]) -> None:
    weight.grad = None  # all the gradients together would be as large as the model
    unused.pop(weight, None)
