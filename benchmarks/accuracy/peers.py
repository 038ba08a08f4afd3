"""What can be done with no shape model, above all with partial labels."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from scipy.interpolate import PchipInterpolator
from skimage.segmentation import random_walker
from torch import Tensor

from benchmarks.augmentation import UNLABELLED
from shapeloss.metrics import largest_component


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels[:, 0], ignore_index=UNLABELLED)


def squared_error(logits: Tensor, labels: Tensor) -> Tensor:
    truth = logits.new_zeros(logits.shape).scatter_(1, labels.clamp(min=0), 1)
    return (logits.softmax(1) - truth).square().mean(1, keepdim=True)[labels != UNLABELLED].mean()


def partial_loss(logits: Tensor, labels: Tensor, dice: float = 0.0) -> Tensor:
    """Cross-entropy, and `dice` times the batch's Dice loss, over the labelled voxels."""
    known = labels[:, 0] != UNLABELLED
    logits, labels = logits.movedim(1, -1)[known], labels[:, 0][known]
    loss = F.cross_entropy(logits, labels, reduction="sum") / max(len(labels), 1)
    if not dice:
        return loss
    ours, truth = logits.softmax(1)[:, 1:], F.one_hot(labels, logits.shape[1])[:, 1:]
    overlap = (2 * (ours * truth).sum(0) + 1e-5) / ((ours + truth).sum(0) + 1e-5)
    return loss + dice * (1 - overlap.mean())


class SizePrior:
    """The partial loss, with each class's usual share `(C,)` of an image as the only knowledge.

    Args:
        weight: Of a push against the running error in each structure's log size.
        offsets: Added to the logits at the labels, to undo how much more often a class is labelled
            than it occurs (logit adjustment, Menon et al. 2021).
    """

    def __init__(self, shares: Tensor, weight: float, offsets: Tensor, dice: float) -> None:
        self.shares, self.weight, self.offsets, self.dice = shares, weight, offsets, dice
        self.seen, self.steps = shares.clone(), 0

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss = partial_loss(
            (logits.movedim(1, -1) + self.offsets).movedim(-1, 1), labels, self.dice
        )
        if not self.weight:
            return loss
        hard = logits.detach().max(1).indices.flatten()
        self.seen.lerp_(hard.bincount(minlength=len(self.shares)) / len(hard), 0.1)
        self.steps += 1
        error = (self.seen / self.shares).log().clamp(-1, 1)
        soft = logits.softmax(1).flatten(2).mean((0, 2)) / self.shares
        return loss + self.weight * min(self.steps / 100, 1) * (error * soft)[1:].mean()


def largest_pieces(predicted: Tensor) -> Tensor:
    """Label maps `(N, *S)` with only the largest piece of each label."""
    cleaned = np.zeros(predicted.shape, np.int8)
    for kept, labels in zip(cleaned, predicted.numpy(), strict=True):
        for label in np.unique(labels[labels > 0]):
            kept[largest_component(labels == label)] = label
    return torch.as_tensor(cleaned)


def walk(image: Tensor, labels: np.ndarray, classes: int, beta: float, core: float = 0.0) -> Tensor:
    """The probabilities `(C, *S)` of scikit-image's random walker, for one image `(*S)`.

    Unlabelled voxels on the image's border seed the background. Dots on an organ's surface are poor
    seeds, so the lines from their centre to them seed it too, up to the share `core` of the way.
    """
    seeds = np.where(labels == UNLABELLED, 0, labels + 1)
    inner = np.pad(np.ones(np.subtract(seeds.shape, 2), bool), 1)
    seeds[~inner & (seeds == 0)] = 1
    if core:
        dots = np.argwhere(labels > 0)
        lines = dots.mean(0) + np.linspace(0, core, 20)[:, None, None] * (dots - dots.mean(0))
        seeds[tuple(lines.round().astype(int).T)] = 2
    smooth = ndimage.gaussian_filter(image.numpy().astype(float), 0.5)
    smooth = (smooth - smooth.min()) / np.ptp(smooth)
    mode = "bf" if image.ndim == 2 else "cg_j"
    found = random_walker(smooth, seeds, beta, mode, return_full_prob=True, prob_tol=1.0)
    probabilities = torch.zeros(classes, *seeds.shape)
    probabilities[np.unique(seeds[seeds > 0]) - 1] = torch.as_tensor(found).float().clamp(0, 1)
    return probabilities


def interpolate(labels: np.ndarray, axis: int, taper: float) -> np.ndarray:
    """Interpolate the signed distances of the labelled slices (Raya and Udupa 1990).

    Past the outer slices the outline shrinks, as an ellipse does, and vanishes after `taper` times
    the gap between the slices.
    """
    stack = np.moveaxis(labels, axis, 0)
    drawn = np.flatnonzero((stack != UNLABELLED).all((1, 2)))
    distance = ndimage.distance_transform_edt
    maps = np.stack([distance(mask) - distance(~mask) for mask in stack[drawn] > 0])
    places = np.arange(len(stack))
    nearest = places.clip(drawn[0], drawn[-1])
    depth = PchipInterpolator(drawn, maps)(nearest)
    beyond = np.abs(places - nearest) / max(taper * np.diff(drawn).mean(), 1e-6)
    shrink = (1 - np.sqrt(1 - beyond.clip(max=1) ** 2)) * depth.max((1, 2))
    return np.moveaxis(depth > shrink[:, None, None], 0, axis)
