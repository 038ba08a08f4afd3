"""Dividing an image among instances, against SciPy's connected components."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from phantoms import SHAPE, SPACING, kidney_masks
from scipy import ndimage

from shapeloss.geometry.regions import nearest_instance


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
    ranks = nearest_instance(mask.to(device), torch.tensor([SPACING[dims]], device=device), 4)
    ranks = F.interpolate(ranks, mask.shape[2:], mode="nearest-exact")[0, 0].cpu().numpy()
    owners = [np.unique(ranks[pieces == piece]).tolist() for piece in range(1, count + 1)]
    assert sorted(owners) == [[rank] for rank in range(count)]
    assert ranks.max() == count - 1
