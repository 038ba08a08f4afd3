"""Every public loss beside MONAI's Dice + CE: 2D and 3D, small and large, at 1 depth or 3."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F

import shapeloss as sl
from benchmarks.speed.label_maps import noisy
from benchmarks.speed.measure import Comparison, Setup, compare
from benchmarks.speed.networks import MONAI, monai_loss

SHAPES = [(12, 3, 56, 72), (6, 3, 320, 384), (2, 3, 36, 44, 28), (2, 3, 112, 136, 88)]
VIEW = 150.0  # the first axis's length, in millimetres


def run(setup: Setup) -> Iterator[Comparison]:
    for (samples, classes, *size), depths in product(SHAPES, (1, 3)):
        spacing = (VIEW / size[0],) * len(size)
        labels = torch.as_tensor(_kidneys(range(100, 100 + samples), size, spacing))[:, None]
        logits, labels = noisy(labels, classes, setup)
        outputs = [F.interpolate(logits, scale_factor=0.5**n).detach() for n in range(depths)]
        sdm = sl.signed_distance(labels.roll(2, 2) > 0, spacing=spacing)
        inputs = [tensor.requires_grad_() for tensor in (sdm, *outputs)]
        work = {}
        for name, loss in {MONAI: monai_loss(), **_losses(len(size), spacing)}.items():
            heads = name in ("ShapeLoss.paper", "SDMRegressionLoss")
            output = sl.TwoHeadedOutput(outputs, sdm) if heads else outputs
            call = partial(sl.DeepSupervision(loss, spatial_dims=len(size)), output, labels)
            work[name] = partial(_step, call, inputs)
        title = f"{'×'.join(map(str, logits.shape))}, at {depths} depth{'s' * (depths > 1)}"
        yield compare(title, work, replace(setup, repeats=min(setup.repeats, 3)))


def _step(call: Callable[[], torch.Tensor], inputs: list[torch.Tensor]) -> object:
    return torch.autograd.grad(call(), inputs, allow_unused=True)


def _kidneys(seeds: range, size: list[int], spacing: tuple[float, ...]) -> np.ndarray:
    """Simulated kidneys, whose second half has the label 2."""
    masks = [sl.synthetic.kidney_shape(n, shape=tuple(size), spacing=spacing).mask for n in seeds]
    labels = np.stack(masks).astype(np.int64)
    labels[:, size[0] // 2 :] *= 2
    return labels


@functools.cache
def _model(dims: int) -> sl.ShapeModel:
    masks = _kidneys(range(34), [50] * dims, (3.0,) * dims) > 0
    return sl.fit_shape_model(masks, spacing=(3.0,) * dims, stn_steps=5, progress=False)


def _losses(dims: int, spacing: tuple[float, ...]) -> dict[str, sl.SegmentationLoss]:
    model, ce = _model(dims), sl.functional.probability_cross_entropy
    plain = [sl.SurfaceCrossEntropyLoss, sl.MomentPoseLoss, sl.BoundaryLoss, sl.HausdorffLoss]
    modelled = [sl.ShapeFeatureLoss, sl.SDMRegressionLoss, sl.PartialLabelLoss, sl.ShapePriorLoss]
    return {
        "DiceCrossEntropyLoss": sl.DiceCrossEntropyLoss(),
        "AmplifiedCrossEntropyLoss": sl.AmplifiedCrossEntropyLoss(),
        "AmplifiedMSELoss": sl.AmplifiedMSELoss(),
        "AugmentedTargetLoss": sl.AugmentedTargetLoss([(1, ce, None)], "softmax"),
        **{kind.__name__: kind(spacing=spacing) for kind in plain},
        "ShapeLoss()": sl.ShapeLoss(spacing=spacing),
        "ShapeLoss(model)": sl.ShapeLoss(model, spacing=spacing),
        "ShapeLoss.paper": sl.ShapeLoss.paper(model, spacing=spacing),
        **{kind.__name__: kind(model, spacing=spacing) for kind in modelled},
    }
