"""The output head and the cross-entropy, written so that `torch.compile` can fuse them.

With a real vocabulary the logits are a step's largest tensor by far. Computed eagerly, they exist
several times over in fp32. Compiled, only the logits and their gradient exist, in the precision of
the forward pass, and the fp32 values stay in registers.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
Norm = Callable[[Tensor], Tensor]

VOCABULARY_MULTIPLE = 128  # a GPU's fastest matrix kernels need sizes that are aligned like this
EVALUATION_CHUNKS = 8
IGNORED_TARGET = -100  # as in F.cross_entropy


class FusedLoss:
    """The mean loss per token, compiled for training. With `with_z`, as `plain_loss` gives it.

    Without gradients it runs eagerly, as an evaluation has other shapes and should compile nothing.
    It then takes the tokens in chunks, so that it needs less memory than training does.
    """

    def __init__(self, compiler: Compiler) -> None:
        self._head_losses = compiler(head_losses)
        self._token_losses = compiler(token_losses)

    def of_hidden(
        self, hidden: Tensor, norm: Norm, weight: Tensor, targets: Tensor, with_z: bool = False
    ) -> Tensor:
        """The loss of the last block's output, given the final norm and the head's weight."""
        if torch.is_grad_enabled() or with_z:
            return _mean(self._head_losses(hidden, norm, weight, targets, with_z), targets)
        return _in_chunks(lambda h, t: token_losses(F.linear(norm(h), weight), t), hidden, targets)

    def of_logits(self, logits: Tensor, targets: Tensor, with_z: bool = False) -> Tensor:
        """The loss of a model that computes its logits itself. The head is then not padded."""
        if torch.is_grad_enabled() or with_z:
            return _mean(self._token_losses(logits, targets, with_z), targets)
        return _in_chunks(token_losses, logits, targets)


def plain_loss(logits: Tensor, targets: Tensor, with_z: bool = False) -> Tensor:
    """The mean cross-entropy. With `with_z` it is a vector, whose second value is the z-loss."""
    logits = logits.float()
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
    return torch.stack([loss, _mean(logits.logsumexp(-1).square(), targets)]) if with_z else loss


def head_losses(
    hidden: Tensor, norm: Norm, weight: Tensor, targets: Tensor, with_z: bool = False
) -> Tensor:
    """Each token's loss. The vocabulary is padded only in here, so no stored shape changes."""
    vocabulary = weight.size(0)
    padded_weight = F.pad(weight, (0, 0, 0, -vocabulary % VOCABULARY_MULTIPLE))
    logits = F.linear(norm(hidden), padded_weight)
    is_padding = torch.arange(logits.size(-1), device=logits.device) >= vocabulary
    return token_losses(logits.masked_fill(is_padding, -math.inf), targets, with_z)


def token_losses(logits: Tensor, targets: Tensor, with_z: bool = False) -> Tensor:
    """Each token's cross-entropy, in fp32. With `with_z`, it is stacked with each token's z-loss.

    The target's logit is picked with a mask. The backward pass of an index or a gather is a
    scatter, which under deterministic algorithms is slow and cannot be fused.
    """
    logits = logits.float()
    is_target = torch.arange(logits.size(-1), device=logits.device) == targets.unsqueeze(-1)
    log_z = logits.logsumexp(-1)
    losses = log_z - torch.where(is_target, logits, 0.0).sum(-1)
    return torch.stack([losses, log_z.square()]) if with_z else losses


def _mean(losses: Tensor, targets: Tensor) -> Tensor:
    if losses.dim() > targets.dim():
        return torch.stack([_mean(term, targets) for term in losses])
    counts = targets.flatten() != IGNORED_TARGET
    return torch.where(counts, losses.flatten(), 0.0).sum() / counts.sum()


def _in_chunks(
    losses: Callable[[Tensor, Tensor], Tensor], inputs: Tensor, targets: Tensor
) -> Tensor:
    input_chunks = inputs.flatten(0, 1).chunk(EVALUATION_CHUNKS)
    target_chunks = targets.flatten().chunk(EVALUATION_CHUNKS)
    return _mean(torch.cat(list(map(losses, input_chunks, target_chunks))), targets)
