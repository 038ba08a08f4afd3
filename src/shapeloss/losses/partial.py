"""Training on clicks, scribbles or a few slices. The method is this library's own."""

from numbers import Integral

import torch
from torch import Tensor, nn

from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import softplus
from shapeloss.losses.base import Measured, advance_ramp
from shapeloss.losses.batch import Batch
from shapeloss.losses.model_stack import ModelLoss
from shapeloss.losses.structures import Models
from shapeloss.shape_model.teaching.teacher import Teacher


class PartialLabelLoss(ModelLoss):
    """Cross-entropy for labels that are mostly `ignore_index`, with a shape model for the rest.

    In each step it completes every sample's labels: it matches the model to the prediction,
    removes the bias that recent matches share, and anchors the shape at the labels. With `q` as
    that mask, and `V` as the organ's usual volume in voxels, each sample costs

        mean_labelled CE + weight / V · (Σ_labelled CE + Σ_unlabelled Σ_structures BCE(p, q))

    A sample is completed only if some of the organ is labelled, and most of it is in view. Dense
    and partial labels may share a batch. Any rotation, mirror image or scaling may come first, if
    it enlarges as often as it shrinks: the predictions' mean size and shape become the model's.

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

    steps: Tensor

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
        super().__init__(model, spacing=spacing, ignore_index=ignore_index, sigmoid=sigmoid)
        if not (weight >= 0 and ramp_steps >= 0):
            raise ValueError(
                f"weight and ramp_steps must be 0 or more, but are {weight} and {ramp_steps}."
            )
        if instances is not None and not (isinstance(instances, Integral) and instances >= 1):
            raise ValueError(f"instances must be a whole number from 1 up, but is {instances!r}.")
        self.weight, self.ramp_steps = weight, ramp_steps
        self.teachers = nn.ModuleList(
            Teacher(m, int(instances or m.instances)) for m in self.stack.models
        )
        self.register_state("steps", torch.zeros((), dtype=torch.long))

    def compute(self, batch: Batch) -> Measured:
        """The loss of the whole batch."""
        structures, entropy = self.stack.structures(batch), _cross_entropy(batch)
        sizes = [organ.size for organ in self.stack.organs]
        odds, truth = (
            batch.log_odds(structures).split(sizes, 1),
            batch.truth(structures).split(sizes, 1),
        )
        known = torch.ones_like(entropy, dtype=torch.bool) if batch.valid is None else batch.valid
        costs = []
        for index, (teacher, own, labels) in enumerate(
            zip(self.teachers, odds, truth, strict=True)
        ):
            masks, holds = teacher(own, labels, known, batch.spacing, self.learning)
            taught = (softplus(own) - own * masks).sum(1, keepdim=True) * holds
            total = torch.where(known, entropy, taught).flatten(1).sum(1)
            costs.append(total * batch.spacing.prod(1) / self.stack.volume[index])
        # It rises slowly at first, while the labels alone teach the network where to look.
        ramp = advance_ramp(self.steps, self.ramp_steps, self.learning) ** 2
        # Each sample is averaged first, so that a dense one does not drown the others.
        return Measured(batch.mean(entropy).mean() + ramp * self.weight * torch.stack(costs).mean())

    def coarse_total(self, batch: Batch) -> Tensor:
        """Under `DeepSupervision`, the coarser outputs learn from the labels alone."""
        return batch.mean(_cross_entropy(batch)).mean()


def _cross_entropy(batch: Batch) -> Tensor:
    """Of each voxel, `(B, 1, *S)`."""
    logits, values = batch.logits, batch.target.values
    if batch.sigmoid or len(batch.classes) == 1:
        odds = batch.log_odds(batch.classes)
        return (softplus(odds) - odds * batch.truth(batch.classes)).mean(1, keepdim=True)
    if values.is_floating_point():
        return -(logits.log_softmax(1) * values).sum(1, keepdim=True)
    return -logits.log_softmax(1).gather(1, values.long())
