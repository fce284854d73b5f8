"""Muon on sharded matrices, with the same bits on any number of ranks.

Muon orthogonalizes each matrix's momentum, which takes the whole matrix. So the update goes in
rounds. In each round every rank is the *owner* of one matrix:

1. All ranks update their rows of the momentum, and send them to the owners.
2. Each owner orthogonalizes its matrix.
3. The owners send the rows back, and all ranks update their rows of the weights.

An owner makes the very calls that a single process would: its matrix is not padded, and not
batched with others, since either would change the rounding. A rank holds one whole matrix at most.

A stack of experts' matrices is sharded by expert, so it needs no messages.
"""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ft.optim.schedule import OptimConfig
from ft.parallel import foreach
from ft.parallel.sharding import local_rows, rows_of, sharded_like

# The Newton-Schulz iteration has Keller Jordan's constants, as torch.optim.Muon does.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_SMALLEST_NORM = 1e-7
# Updates are scaled to this root mean square, which is about AdamW's. So one learning rate and one
# weight decay suit both optimizers.
_UPDATE_RMS = 0.2


class Muon:
    """Muon with Nesterov momentum, which is sharded as the weights are.

    Args:
        matrices: The parameters to update, by name. Each is a matrix, or a stack of matrices.
        config: The momentum and the weight decay.
        dtype: The precision of the orthogonalization, and of the rows that are sent.

    Attributes:
        state: Each matrix's state by name, as views that a checkpoint reads and fills.
    """

    def __init__(
        self, matrices: Mapping[str, DTensor], config: OptimConfig, dtype: torch.dtype
    ) -> None:
        self._config = config
        self._dtype = dtype
        self.state: dict[str, dict[str, Tensor]] = {}
        self._rounds: list[_Shards] = []

        mesh = next(iter(matrices.values())).device_mesh
        ranks = mesh.get_group(mesh.ndim - 1)  # under HSDP, each replica makes the whole update
        # Matrices of similar cost share a round, so that no owner waits long for another.
        names = [name for name, matrix in matrices.items() if matrix.dim() == 2]
        names.sort(key=lambda name: _cost(matrices[name]))
        for start in range(0, len(names), ranks.size()):
            in_round = names[start : start + ranks.size()]
            self._add(in_round, _Round([matrices[name] for name in in_round], ranks))
        for name, stack in matrices.items():
            if stack.dim() == 3:
                self._add([name], _Stack([stack]))

    def _add(self, names: Sequence[str], round_: "_Shards") -> None:
        self._rounds.append(round_)
        momenta = round_.split(round_.momentum)
        for name, matrix, rows in zip(names, round_.matrices, momenta, strict=True):
            self.state[name] = {"momentum_buffer": sharded_like(matrix, rows)}

    def step(self, lr: float) -> None:
        """Update the weights from their gradients. Every rank must call this."""
        # Each operation on shards is one multiplication or one addition. A kernel that does both,
        # such as `lerp`, may round its scalar tail differently from its SIMD body.
        beta = self._config.muon_momentum
        for round_ in self._rounds:
            gradient = _join([_gradient_rows(matrix) for matrix in round_.matrices])
            gradient *= 1 - beta
            round_.momentum *= beta
            round_.momentum += gradient
            nesterov = round_.momentum * beta + gradient

            update = round_.orthogonalize(nesterov.to(self._dtype)).float()

            shards = [local_rows(matrix) for matrix in round_.matrices]
            weights = _join(shards)
            weights *= 1 - lr * self._config.weight_decay
            weights -= update * lr
            foreach.copy_(shards, round_.split(weights))


class _Shards:
    """Parameters that are updated together. This rank's rows of them are kept in flat tensors."""

    def __init__(self, matrices: Sequence[DTensor]) -> None:
        self.matrices = matrices
        self._shard_shapes = [local_rows(matrix).shape for matrix in matrices]
        self._shard_numels = [shape.numel() for shape in self._shard_shapes]
        self.momentum = torch.zeros(sum(self._shard_numels), device=matrices[0].device)

    def split(self, flat: Tensor) -> list[Tensor]:
        """Return a view of this rank's rows of each matrix."""
        pieces = flat.split(self._shard_numels)
        return [piece.view(shape) for piece, shape in zip(pieces, self._shard_shapes, strict=True)]

    def orthogonalize(self, own_rows: Tensor) -> Tensor:
        """Take this rank's rows of the matrices, and return its rows of their updates."""
        raise NotImplementedError


class _Stack(_Shards):
    """One stack, of which this rank has some whole matrices."""

    def orthogonalize(self, own_rows: Tensor) -> Tensor:
        for matrix in self.split(own_rows)[0]:
            # A kernel may round by its input's alignment, and a copy has the same on every rank.
            matrix.copy_(_scaled_update(matrix.clone()))
        return own_rows


class _Round(_Shards):
    """One matrix for each rank, or fewer."""

    def __init__(self, matrices: Sequence[DTensor], ranks: dist.ProcessGroup) -> None:
        super().__init__(matrices)
        self._ranks = ranks
        rank, size = ranks.rank(), ranks.size()
        self._owned_shape = matrices[rank].shape if rank < len(matrices) else torch.Size([0, 0])
        rows, columns = self._owned_shape
        self._numel_to_owner = self._shard_numels + [0] * (size - len(matrices))
        self._numel_from_rank = [len(rows_of(rows, other, size)) * columns for other in range(size)]

    def orthogonalize(self, own_rows: Tensor) -> Tensor:
        whole = self._exchange(own_rows, self._numel_to_owner, self._numel_from_rank)
        if whole.numel():
            whole = _scaled_update(whole.view(self._owned_shape)).flatten()
        return self._exchange(whole, self._numel_from_rank, self._numel_to_owner)

    def _exchange(self, flat: Tensor, to_send: list[int], to_receive: list[int]) -> Tensor:
        if self._ranks.size() == 1:
            return flat
        received = flat.new_empty(sum(to_receive))
        dist.all_to_all_single(received, flat, to_receive, to_send, group=self._ranks)
        return received


def _scaled_update(matrix: Tensor) -> Tensor:
    return newton_schulz(matrix) * (_UPDATE_RMS * math.sqrt(max(matrix.shape)))


def newton_schulz(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and with singular values near 1."""
    is_tall = matrix.size(0) > matrix.size(1)
    wide = matrix.T if is_tall else matrix  # so that the Gram matrix is the smaller one
    wide = wide / wide.norm().clamp(min=_SMALLEST_NORM)
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = wide @ wide.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        wide = torch.addmm(wide, polynomial, wide, beta=linear)
    return wide.T if is_tall else wide


def _cost(matrix: Tensor) -> int:
    return min(matrix.shape) * matrix.numel()


def _gradient_rows(matrix: Tensor) -> Tensor:
    """A matrix that the step did not use has a gradient of zero."""
    if matrix.grad is None:
        return torch.zeros_like(local_rows(matrix))
    return local_rows(matrix.grad)


def _join(shards: Sequence[Tensor]) -> Tensor:
    return torch.cat([shard.flatten() for shard in shards])
