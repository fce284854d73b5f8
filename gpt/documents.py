"""Attention that stops at the end of a document, for sequences that hold several.

The end-of-text token is the last token of its document. The token after it sees only itself. But
where that id is the BOS too, it is a document's first token, so that the text can attend to it.

The mask is a dense tensor. FlexAttention could skip the masked blocks, but it has no dropout and no
backward pass on the CPU, so the tests could not check its bits.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def positions(tokens: Tensor, end_of_text: int, is_bos: bool = False) -> Tensor:
    """Each token's position in its document. A sequence's first token always has position 0."""
    in_sequence = torch.arange(tokens.size(1), device=tokens.device)
    is_end = tokens == end_of_text
    begins_document = is_end if is_bos else F.pad(is_end[:, :-1], (1, 0))
    start_of_document = torch.where(begins_document, in_sequence, 0).cummax(1).values
    return in_sequence - start_of_document


def attention_mask(positions: Tensor, dtype: torch.dtype) -> Tensor:
    """What to add to the attention scores, with the shape `(batch, 1, query, key)`.

    All layers share this tensor. From a mask of bools, each layer would make and keep its own.
    """
    keys = torch.arange(positions.size(1), device=positions.device)
    queries = keys[:, None]
    first_visible = queries - positions[:, None, :, None]
    is_hidden = (keys < first_visible) | (keys > queries)
    return torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -math.inf)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, dropout: float) -> Tensor:
    """Attention under an `attention_mask`. The shapes are `(batch, head, time, channel)`."""
    # A GPU's flash kernel takes no mask, and its memory-efficient one may not take grouped queries.
    # Repeating the heads avoids the remaining kernel, which keeps every score in memory.
    queries_per_key = q.size(1) // k.size(1)
    if queries_per_key > 1:
        k = k.repeat_interleave(queries_per_key, dim=1)
        v = v.repeat_interleave(queries_per_key, dim=1)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=dropout)
