"""How `ShapeLoss` grows with the organs: kernel launches, memory kept for backward, and time."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.speed.measure import Comparison, Setup, Target, backward, compare, ratios, threads
from shapeloss import DiceCrossEntropyLoss, ShapeLoss, ShapeModel, fit_shape_model
from shapeloss.io import list_masks, read_mask
from shapeloss.synthetic import kidney_shape

ORGANS, SIDE, SPACING = 13, 96, (2.5, 2.5, 3.0)
OURS, BASE, PEER = "ShapeLoss", "its Dice + CE alone", "MONAI's DiceCELoss"


def run(setup: Setup) -> Iterator[Comparison]:
    from monai.losses import DiceCELoss

    models, labels = abdomen(setup)
    for count, limit in ((1, 500), (ORGANS, 1500)):
        chosen = {label: models[label] for label in range(1, count + 1)}
        criteria = {OURS: ShapeLoss(chosen, spacing=SPACING), BASE: DiceCrossEntropyLoss()}
        costs = {name: on_accelerator(loss, count + 1, SIDE) for name, loss in criteria.items()}
        logits, truth = noisy(labels * (labels <= count), count + 1, setup)
        criteria[PEER] = DiceCELoss(to_onehot_y=True, softmax=True, include_background=False)
        work = {name: backward(partial(c, logits, truth), logits) for name, c in criteria.items()}
        result = compare(f"{count} of the abdomen's organs, {SIDE}³", work, setup)
        many = 3 if count > 1 else None
        result.targets = [
            Target("launches", costs[OURS][0], at_most=limit),
            Target("Dice + CE's launches", costs[BASE][0]),
            Target("memory kept over Dice + CE's", costs[OURS][1] / costs[BASE][1], at_most=many),
            Target("time over DiceCELoss's", ratios(result, OURS, PEER)["time"], at_most=many),
        ]
        yield result
    yield _growth(models[2], setup)


def _growth(model: ShapeModel, setup: Setup) -> Comparison:
    work, kept = {}, []
    for count in (20, 50, 100):
        criterion = ShapeLoss(dict.fromkeys(range(1, count + 1), model), spacing=SPACING)
        blocks = torch.arange(125).view(5, 5, 5).add(1).remainder(count + 1)
        labels = blocks.kron(torch.ones(10, 10, 10, dtype=torch.long))[None, None, 1:-1, 1:-1, 1:-1]
        logits, truth = noisy(labels, count + 1, setup)
        kept.append(on_accelerator(criterion, count + 1, 48)[1])
        work[f"{count} structures"] = backward(partial(criterion, logits, truth), logits)
    result = compare("ShapeLoss as the structures grow, 48³", work, setup)
    result.targets = [
        Target("growth of time", ratios(result, "100 structures", "20 structures")["time"]),
        Target("growth of memory kept", kept[-1] / kept[0], at_most=5.5),
    ]
    return result


class _CountLaunches(TorchDispatchMode):
    """Every operation but views and allocations. A distance map is one pass per axis, and more."""

    launches = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name == "distance_map":
            self.launches += 2 * (args[0].ndim - 2) + 1
        elif not (func.is_view or "empty" in name or name == "_unsafe_view"):
            self.launches += 1
        return func(*args, **(kwargs or {}))


def on_accelerator(criterion: nn.Module, channels: int, side: int) -> tuple[int, int]:
    """The launches of one step on `meta` tensors, and the bytes that its graph adds and keeps."""
    criterion = copy.deepcopy(criterion).to("meta")
    logits = torch.empty(1, channels, side, side, side, device="meta", requires_grad=True)
    labels = torch.empty(1, 1, side, side, side, dtype=torch.long, device="meta")
    own = [getattr(m, name) for m in criterion.modules() for name in getattr(m, "_state", ())]
    kept = []
    keep: Callable[[Tensor], Tensor] = lambda tensor: kept.append(tensor) or tensor  # noqa: E731
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t), _CountLaunches() as counter:
        criterion(logits, labels).backward()
    storages = {t.untyped_storage() for t in kept} - {t.untyped_storage() for t in [logits, *own]}
    return counter.launches, sum(storage.nbytes() for storage in storages)


def noisy(labels: Tensor, channels: int, setup: Setup) -> tuple[Tensor, Tensor]:
    """Logits that miss the labels by two voxels, and the labels, on the device."""
    logits = torch.randn(1, channels, *labels.shape[2:]).scatter_(1, labels.roll(2, 2), 6.0)
    return logits.to(setup.device).requires_grad_(), labels.to(setup.device)


@threads(2)
def abdomen(setup: Setup) -> tuple[dict[int, ShapeModel], Tensor]:
    """A model of each organ, and a patch `(1, 1, *S)` from the middle of one more scan."""
    if setup.data is None:
        scans = [_phantom(seed) for seed in range(8)]
    else:
        scans = [read_mask(path)[0] for path in list_masks(setup.data / "abdomen_ct" / "labelsTr")]
    *scans, unseen = scans
    models = {
        label: fit_shape_model(
            [scan == label for scan in scans if (scan == label).any()],
            spacing=SPACING,
            pose="moments",
            progress=False,
        )
        for label in range(1, ORGANS + 1)
    }
    corner = np.argwhere(unseen > 0).mean(0).astype(int) + SIDE // 2
    patch = np.pad(unseen, SIDE)[tuple(slice(start, start + SIDE) for start in corner)]
    return models, torch.as_tensor(patch.astype(np.int64))[None, None]


def _phantom(seed: int) -> np.ndarray:
    scan = np.zeros((SIDE,) * 3, np.uint8)
    for label, place in zip(range(1, ORGANS + 1), np.ndindex(3, 3, 3), strict=False):
        organ = kidney_shape(100 * seed + label, shape=(32,) * 3, spacing=(5, 5, 6)).mask
        scan[tuple(slice(32 * index, 32 * index + 32) for index in place)] = label * organ
    return scan
