"""Every public loss, and how it is called. A new loss joins by one row in `CASES`."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import shapeloss as sl
from benchmarks.gpu.scenes import Scene

Models = dict[int, sl.ShapeModel]
Step = Callable[[Scene], tuple[Tensor, ...]]


def _one_head(scene: Scene) -> tuple[Any, Tensor]:
    return scene.logits, scene.labels


def _two_heads(scene: Scene) -> tuple[Any, Tensor]:
    return sl.TwoHeadedOutput(scene.logits, scene.sdm), scene.labels


def _two_depths(scene: Scene) -> tuple[Any, Tensor]:
    return [scene.logits, scene.logits[:, :, ::2, ::2]], scene.labels


def _every_fourth_slice(scene: Scene) -> tuple[Any, Tensor]:
    sparse = torch.full_like(scene.labels, -100)
    sparse[:, :, ::4] = scene.labels[:, :, ::4]
    return scene.logits, sparse


def _ignored_edge(scene: Scene) -> tuple[Any, Tensor]:
    labels = scene.labels.clone()
    labels[..., :2].fill_(-100)
    return scene.logits, labels


def _regions(scene: Scene) -> tuple[Any, Tensor]:
    return scene.logits[:, 1:] - 1.75, torch.cat([scene.labels == 1, scene.labels > 0], 1)


class Case(NamedTuple):
    """How to make a criterion from the model of label 1, and its arguments from a scene."""

    build: Callable[[Models], Callable[..., Tensor]]
    arguments: Callable[[Scene], tuple[Any, Tensor]] = _one_head

    def step(self, model: sl.ShapeModel) -> Step:
        """A fresh criterion's training call. It gives the loss, and each head's gradient."""
        criterion = self.build({1: model})

        def step(scene: Scene) -> tuple[Tensor, ...]:
            device, dtype = scene.logits.device, scene.logits.dtype
            with torch.autocast(device.type, dtype) if dtype.itemsize == 2 else nullcontext():
                loss = criterion(*self.arguments(scene), spacing=scene.spacing)
            # As a GradScaler does, or the gradients would underflow in float16.
            gradients = torch.autograd.grad(1024 * loss, scene[:2], allow_unused=True)
            return loss.detach(), *(gradient for gradient in gradients if gradient is not None)

        return step


def _shape_loss(models: Models | None = None, sigmoid: bool = False) -> sl.ShapeLoss:
    return sl.ShapeLoss(models, ramp_steps=0, sigmoid=sigmoid)


def _augmented(_: Models) -> nn.Module:
    entropy = sl.functional.probability_cross_entropy
    return sl.AugmentedTargetLoss([(1, entropy, None), (2, entropy, torch.square)], "softmax")


def _composite(_: Models) -> nn.Module:
    terms = {"amplified": sl.AmplifiedMSELoss(), "moments": sl.MomentPoseLoss()}
    return sl.CompositeLoss(terms, base=sl.DiceCrossEntropyLoss(), calibration="learnable")


MAIN_CASES = {
    "DiceCrossEntropyLoss": Case(lambda _: sl.DiceCrossEntropyLoss()),
    "ShapeLoss()": Case(lambda _: _shape_loss()),
    "ShapeLoss(model)": Case(_shape_loss),
    "ShapeLoss, two heads": Case(_shape_loss, _two_heads),
    "PartialLabelLoss": Case(lambda m: sl.PartialLabelLoss(m, ramp_steps=0), _every_fourth_slice),
}
CASES = MAIN_CASES | {
    "DeepSupervision": Case(lambda m: sl.DeepSupervision(_shape_loss(m)), _two_depths),
    "ShapeLoss, ignored voxels": Case(_shape_loss, _ignored_edge),
    "ShapeLoss, regions": Case(lambda m: _shape_loss(m, sigmoid=True), _regions),
    "ShapePriorLoss": Case(lambda m: sl.ShapePriorLoss(m, ramp_steps=0)),
    "ShapeLoss.paper": Case(lambda m: sl.ShapeLoss.paper(m, ramp_steps=0), _two_heads),
    "AmplifiedCrossEntropyLoss": Case(lambda _: sl.AmplifiedCrossEntropyLoss()),
    "AmplifiedMSELoss": Case(lambda _: sl.AmplifiedMSELoss()),
    "AugmentedTargetLoss": Case(_augmented),
    "BoundaryLoss": Case(lambda _: sl.BoundaryLoss(), _every_fourth_slice),
    "CompositeLoss": Case(_composite),
    "HausdorffLoss": Case(lambda _: sl.HausdorffLoss()),
    "MomentPoseLoss": Case(lambda _: sl.MomentPoseLoss()),
    "SDMRegressionLoss": Case(lambda m: sl.SDMRegressionLoss(m, band=True), _two_heads),
    "ShapeFeatureLoss": Case(sl.ShapeFeatureLoss),
    "SurfaceCrossEntropyLoss": Case(lambda _: sl.SurfaceCrossEntropyLoss()),
}
