"""Tell a weight that was pruned elsewhere from one whose zeros are only small values that were rounded."""

from torch import Tensor

_LEAST_ZEROS = 0.05  # a dense layer has next to no exact zeros
_ROWS_TO_SAMPLE = 64
_GROUP = 32


def has_zeros(weight: Tensor) -> bool:
    sample = _sample(weight)
    return sample.numel() > 0 and float((sample == 0).float().mean()) >= _LEAST_ZEROS


def looks_pruned(weight: Tensor) -> bool:
    """Say whether it is 2:4, or has more zeros than rounding gives."""
    if not has_zeros(weight):
        return False
    sample = _sample(weight)
    if sample.shape[-1] % 4 == 0 and ((sample == 0).reshape(-1, 4).sum(-1) >= 2).all():
        return True
    # Rounding sends about as many of a group's weights to the codes 1 and -1 together as it sends to 0, or more.
    width = min(_GROUP, sample.shape[-1])
    groups = sample.abs().unfold(-1, width, width).reshape(-1, width)
    repeats = (groups[:, :, None] == groups[:, None, :]).sum(-1)
    commonest_nonzero = repeats.where(groups != 0, 0).amax(-1)
    return bool((groups == 0).sum() > 1.5 * commonest_nonzero.sum())


def _sample(weight: Tensor) -> Tensor:
    """Take some rows, of the first expert. Rows that are all zero are padding, or were initialized so."""
    matrix = weight[0] if weight.ndim == 3 else weight
    rows = matrix[:: max(len(matrix) // _ROWS_TO_SAMPLE, 1)].float()
    return rows[rows.any(-1)]
