"""Dividing an image among instances, against SciPy's connected components."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from phantoms import SHAPE, SPACING, kidney_masks
from scipy import ndimage

from shapeloss.organs.regions import CELLS, nearest_instance


def ranks_of(mask, spacing, count):
    grid = [min(length, CELLS[len(spacing)]) for length in mask.shape[2:]]
    cells = torch.tensor(np.multiply(spacing, mask.shape[2:]) / grid).float().to(mask.device)
    shares = F.interpolate(mask.float().cpu(), grid, mode="area").to(mask.device)
    return nearest_instance(shares, cells[None], count)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("count", [1, 2, 3])
def test_each_organ_lies_in_a_region_of_its_own_and_a_speck_in_none(dims, seed, count, device):
    organs = [
        kidney_masks(dims, [10 * seed + n], scale=1 - 0.12 * n, max_angle=180, max_shift=0)
        for n in range(count)
    ]
    mask = torch.cat([F.pad(organ, [3, 3] * dims) for organ in organs], 2 + seed % dims)
    pieces, found = ndimage.label(mask[0, 0])
    assert found == count
    mask[(..., *[slice(SHAPE[dims][1] // 8)] * dims)] = True
    ranks = ranks_of(mask.to(device), SPACING[dims], 4)
    ranks = F.interpolate(ranks, mask.shape[2:], mode="nearest-exact")[0, 0].cpu().numpy()
    owners = [np.unique(ranks[pieces == piece]).tolist() for piece in range(1, count + 1)]
    assert sorted(owners) == [[rank] for rank in range(count)]
    assert ranks.max() == count - 1


@pytest.mark.parametrize("seed", range(10))
def test_a_thin_wall_or_a_winding_vessel_is_one_organ(dims, seed, device):
    rng, side = np.random.default_rng(seed), {2: 256, 3: 96}[dims]
    angles = rng.uniform(0, 7) + np.linspace(0, rng.uniform(4, 7), 2000)
    curve = np.stack([np.cos(angles), np.sin(angles), np.sin(1.5 * angles) * (dims - 2)])[:dims]
    mask = torch.zeros(1, 1, *[side] * dims, device=device)
    mask[0, 0, *torch.tensor(side * (0.5 + rng.uniform(0.1, 0.48) * curve)).long()] = 1
    assert not ranks_of(mask, [1] * dims, 2).any()
