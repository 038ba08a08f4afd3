"""Small linear systems, solved without making the host wait for its device."""

import torch
from torch import Tensor

# Beyond this many unknowns, torch may hand a batch on CUDA to MAGMA, which synchronises.
_MOST_UNKNOWNS = 16


def solve_positive(matrix: Tensor, right: Tensor) -> Tensor:
    """`matrix⁻¹ right`, for positive definite `(B, N, N)` and `(B, N, M)`, by block elimination."""
    size = _MOST_UNKNOWNS
    if matrix.shape[1] <= size:
        return torch.linalg.inv_ex(matrix).inverse @ right
    inverse = torch.linalg.inv_ex(matrix[:, :size, :size]).inverse
    coupling, head = inverse @ matrix[:, :size, size:], inverse @ right[:, :size]
    below = matrix[:, size:, :size]
    tail = solve_positive(
        matrix[:, size:, size:] - below @ coupling, right[:, size:] - below @ head
    )
    return torch.cat([head - coupling @ tail, tail], 1)
