"""Moving one organ's outline towards the plausible shape that matches it, where it is in doubt.

With a voxel's margin `m`, the usual margin `u`, and its depth `d_k` in the match's class `k`, from
-1 to 1 truncations, the logit of each class changes by

    strength · gain · blur · max(u - m, 0) · d_k

`blur` is the share by which the edge is less sharp there than the network's edges usually are, and
1 in a leak. So the match moves little near its own surface, where it is unsure itself, and nothing
in a prediction that is evenly smooth, however much the model would like to.
"""

import math

import numpy as np
import scipy
import torch
from torch import Tensor

from shapeloss._utils.words import Remark
from shapeloss.geometry.components import dilate, find_pieces, grow_box
from shapeloss.geometry.sampling import Grid
from shapeloss.matching.matcher import BAND, Matcher
from shapeloss.shape_model.frame import TRUNCATION
from shapeloss.shape_model.neighbours import reconcile
from shapeloss.tasks.refine.classes import usual_margin
from shapeloss.tasks.refine.crop import Crop


def move_outline(crop: Crop, matcher: Matcher, strength: float) -> Tensor | None:
    """What to add to the crop's logits, `(K, *box)`, if anything."""
    settings, replacing = crop.settings, strength == math.inf
    blur = _measure_blur(crop) if crop.weak.any() else np.zeros_like(crop.margins)
    cores = ~dilate(~crop.weak)  # of weak patches that are more than a thin band
    if not (replacing or blur.any() or cores.any()):
        return None
    depths, dice = _match(crop, matcher, 0.0 if replacing else settings.growth)
    if dice < matcher.least_dice:
        crop.notes.append(Remark("left its outline alone, since no shape matches it", "no_match"))
        return None
    if replacing:
        offsets = depths * crop.typical
        for rows in crop.classes.kinds:  # the odds within a structure stay
            offsets[rows] -= crop.logits[rows].amax(0)
    else:
        shortfall = (crop.usual - crop.margins).clip(min=0)
        shortfall *= np.maximum(blur, _find_leaks(crop, depths, cores))
        offsets = depths * torch.from_numpy(shortfall * (strength * settings.gain))
    # The winner keeps its logit, so that no class outside the model overtakes it.
    offsets += crop.logits.amax(0) - (crop.logits + offsets).amax(0)
    idle = crop.locked | ((crop.labels == 0) & (depths[0] > BAND).numpy())
    return offsets.masked_fill_(torch.from_numpy(idle), 0)


def _measure_blur(crop: Crop) -> np.ndarray:
    """`blur`, if the network hesitates over more than the voxels beside the outline, and else 0.

    Its margins then creep towards 0 over several voxels. Margins are also low where sharp
    predictions were averaged, resampled or scaled down in part, but there they fall in steps.
    """
    settings, margins, none = crop.settings, crop.margins, np.zeros_like(crop.margins)
    surface = np.any([dilate(mask) & dilate(~mask) for mask in crop.masks()], 0) & ~crop.locked
    if not surface.any():
        return none
    # A smooth field crosses 0 anywhere between two voxels, so their margins are spread evenly, and
    # the lower quartile is a third of the upper. In a split vote, many are ties, or all are alike.
    lower, upper = np.quantile(margins[surface], 0.25), usual_margin(margins[surface])
    if not upper / settings.unevenness < 3 * lower < upper * settings.unevenness:
        return none
    lowest = scipy.ndimage.minimum_filter(margins, 3)
    highest = scipy.ndimage.maximum_filter(margins, 5)
    low = (margins < upper) & ~crop.locked
    sloping = (lowest < settings.fall * margins) & (margins < settings.rise * highest) & ~surface
    if (sloping & low).sum() <= settings.least_doubt * (margins.ndim - 1) * low.sum():
        return none
    # An edge may be evenly sharp in voxels, or in millimetres.
    window = [2 * round(2 * max(crop.spacing) / step) + 1 for step in crop.spacing]
    peaks = highest, scipy.ndimage.maximum_filter(margins, window)
    blur = (1 - np.maximum(*(peak / usual_margin(peak[surface]) for peak in peaks))).clip(min=0)
    return blur if np.quantile(blur[surface], 0.9) > settings.least_blur else none


def _find_leaks(crop: Crop, depths: Tensor, cores: np.ndarray) -> np.ndarray:
    """Weak parts of the organ that stand out from all around, and lie far from the match's label.

    A band along the outline is no such patch, and neither is a tile whose logits are all smaller.
    """
    depth = np.select([crop.labels == label for label in crop.classes.labels], depths.numpy())
    patches, leaks = find_pieces(crop.weak), np.zeros_like(cores)
    far = (depth < -crop.settings.leak) & crop.own
    refuted = (patches.count(far) > patches.sizes / 2) & (patches.count(far & cores) > 0)
    for patch in np.flatnonzero(refuted).tolist():
        box = grow_box(patches.box([patch]), 1, leaks.shape)
        inside, margins = patches.mask([patch], box), crop.margins[box]
        around = np.median(margins[dilate(inside) & ~inside])
        leaks[box] |= inside & (usual_margin(margins[inside]) < crop.settings.weak * around)
    return leaks


def _match(crop: Crop, matcher: Matcher, growth: float) -> tuple[Tensor, float]:
    """The depths `(K, *box)` in the match's classes, and its Dice. Weak voxels count for less."""
    weight = (crop.margins / (crop.settings.weak * crop.usual).clip(min=1e-30)).clip(max=1)
    weight, masks = torch.from_numpy(weight * ~crop.locked), torch.from_numpy(crop.masks())
    spacing = torch.tensor([crop.spacing], dtype=torch.float32)
    shape, overlap = matcher((masks * weight)[None], spacing, visible=weight[None, None])
    sdm = matcher.space.render(shape, Grid(crop.own.shape, spacing))[0]
    sdm -= growth / TRUNCATION
    depths = crop.classes.depths(reconcile(sdm[None], crop.model.summary, 1.0)[0]).clamp_(-1, 1)
    for mask, count, rows in zip(
        masks, crop.model.topology.pieces, crop.classes.members.T, strict=False
    ):
        if count.frequencies[0] and mask.sum() < crop.settings.speck * masks.sum():
            depths[rows] = 2.0 * mask - 1  # some organs lack it, so a speck of it stays as it is
    return depths, overlap.dice().item()
