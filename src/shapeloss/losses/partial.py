"""Training on clicks, scribbles or a few slices. The method is this library's own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shapeloss._utils.errors import read_count
from shapeloss._utils.module import snapshot
from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import softplus
from shapeloss.losses._batch import Batch, Request
from shapeloss.losses._classes import weigh_classes
from shapeloss.losses._coverage import Coverage
from shapeloss.losses._organs import Models, Organs
from shapeloss.losses._term import MOMENTUM, SegmentationLoss, advance_ramp
from shapeloss.matching.settings import Teaching
from shapeloss.matching.teacher import Teacher
from shapeloss.organs.exposure import Status


class PartialLabelLoss(SegmentationLoss):
    """Cross-entropy for labels that are mostly `ignore_index`, with a shape model for the rest.

    The method is ours. In each step it completes every sample's labels: it matches the model to
    the prediction, removes the bias that recent matches share, and anchors the shape at the labels.
    With `q` as that mask, and `V` as the organ's usual volume in voxels, each sample costs

        mean_labelled CE + ramp² weight / V · (Σ_labelled CE + Σ_unlabelled Σ_structures BCE(p, q))

    It takes logits `(B, C, *S)`, and labels or probabilities. A sample is completed only if some of
    the organ is labelled, and most of it is in view. Dense and partial labels may share a batch.
    Any rotation, mirror image or scaling may come first, if it enlarges as often as it shrinks:
    the predictions' mean size and shape become the model's. Coarse outputs get the first term.

    Args:
        model: A `ShapeModel`, or `{label or labels: ShapeModel}`.
        spacing: `(D,)` or `(B, D)`. By default that of the fit.
        ignore_index: The label of voxels that nobody labelled.
        weight: Of the second term.
        ramp_steps: The training calls over which that term fades in, since an untrained network's
            matches mean little; 0 for none.
        instances: How many organs an image has at most; by default as in the masks of the fit.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.

    Examples:
        >>> import shapeloss as sl
        >>> masks = [sl.synthetic.kidney_shape(seed, shape=(40, 40)).mask for seed in range(12)]
        >>> shape_model = sl.fit_shape_model(masks, spacing=(4, 4), pose="moments")
        >>> criterion = sl.PartialLabelLoss(shape_model, ramp_steps=0)
        >>> labels = torch.full((1, 40, 40), -100)
        >>> labels[0, 20, 20] = 1  # one click
        >>> logits = (8 * torch.tensor(masks[0]) - 4.0)[None, None]
        >>> logits[..., 0, 0] = 4  # a false positive, far from any label
        >>> criterion(logits.requires_grad_(), labels).backward()
        >>> bool(logits.grad[..., 0, 0] > 0)
        True
    """

    organs: Organs
    steps: Tensor
    _use: Tensor  # the running share of samples that each model made a mask for
    settings = Teaching()
    advice = (
        "Their labels count, but the shape model made no mask: see coverage(). That is harmless "
        "while the network has not found the organ. If the patches are smaller than the organ, or "
        "its shape varies too much, train on the masks of ShapeModel.complete instead."
    )

    def __init__(
        self,
        model: Models,
        *,
        spacing: Spacing | None = None,
        ignore_index: int = -100,
        weight: float = 1.0,
        ramp_steps: int = 150,
        instances: int | None = None,
        sigmoid: bool = False,
    ) -> None:
        super().__init__(spacing=spacing, ignore_index=ignore_index, sigmoid=sigmoid)
        models = self.hold(model).models
        if not (weight >= 0 and ramp_steps >= 0):
            raise ValueError(
                f"weight and ramp_steps must be 0 or more, but are {weight} and {ramp_steps}."
            )
        instances = read_count("instances", instances)
        self.weight, self.ramp_steps, self.instances = weight, ramp_steps, instances
        self.teachers = nn.ModuleList(
            Teacher(m, instances or m.instances, self.settings) for m in models
        )
        self._coverage = Coverage(self.organs.prefixes)
        self.patience = max(self.patience, ramp_steps)
        self.register_state("_use", torch.ones(len(models), dtype=torch.float32), saved=False)
        self.register_state("steps", torch.zeros((), dtype=torch.long))

    def coverage(self, *, reset: bool = False) -> dict[str, float]:
        """The shares of this rank's training samples in which the organ got a mask, and why not.

        `whole` got one. `absent` had no label in the organ, `cut` was partly out of view, and in
        `misfit` the prediction was unlike the model. This waits for the device.

        Args:
            reset: Whether to start counting anew.
        """
        return self._coverage.shares(reset)

    def request(self, batch: Batch) -> Request:
        """The plain cross-entropy."""
        return Request(0.0)

    def compute(self, batch: Batch) -> Tensor:
        """The loss of the whole batch."""
        sums = batch.sums(self.request(batch))
        entropy = weigh_classes(sums.entropy, sums.background_entropy, None, batch)
        if batch.sigmoid:
            summed, counts = entropy.mean(1), batch.voxels.mean(1)
        else:  # a one-hot target's zeros are padding
            summed, counts = entropy.sum(1), sums.truth[..., 0, 0].sum(1)
        # Each sample is averaged first, so that a dense one does not drown the others.
        labelled = (summed / counts.clamp(min=1)).mean()
        if batch.coarse:
            return labelled
        self.organs.require_room(batch)
        costs, statuses = [], []
        organs = zip(self.teachers, self.organs.models, self.organs.by_model(batch), strict=True)
        every_odds = batch.log_odds(self.organs.structures(batch)).split(self.organs.sizes, 1)
        for (teacher, model, structures), odds in zip(organs, every_odds, strict=True):
            known = batch.known(structures)
            known = torch.ones_like(odds[:, :1], dtype=torch.bool) if known is None else known
            evidence = known.all(1, keepdim=True)
            if batch.target.values.is_floating_point() and not batch.sigmoid:
                evidence = evidence & batch.target.values.any(1, keepdim=True)
            truth = batch.truth(structures)
            made = teacher(odds, truth, evidence, batch.spacing, self.learning)
            masks, valid = snapshot(made.masks), snapshot(made.valid)
            statuses.append(made.status)
            taught = ((softplus(odds) - odds * masks) * (valid & ~known)).flatten(1).sum(1)
            costs.append((summed + taught) * batch.spacing.prod(1) / model.frame.volume)
        if self.learning:
            self._count(statuses)
        # It rises slowly at first, while the labels alone teach the network where to look.
        ramp = advance_ramp(self.steps, self.ramp_steps, self.learning) ** 2
        return labelled + ramp * self.weight * torch.stack(costs).mean()

    def _count(self, statuses: list[Tensor]) -> None:
        room = max([status.shape[1] for status in statuses])
        padded = [F.pad(s, [0, room - s.shape[1]], value=int(Status.ABSENT)) for s in statuses]
        status = torch.stack(padded, 2)
        self._coverage.add(status)
        self._use.lerp_((status == int(Status.WHOLE)).any(1).to(self._use.dtype).mean(0), MOMENTUM)
        self._activity.copy_(self._use.amin())
