"""The shape model that users hold: the fitted data, with the tools as its methods."""

from typing import Literal, overload

import torch
from torch import Tensor

from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import autocast_off
from shapeloss.inputs.classes import Labels
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.tasks.complete.pipeline import Completion
from shapeloss.tasks.refine.pipeline import refine_batch
from shapeloss.tasks.refine.report import RefineReport
from shapeloss.tasks.refine.settings import Refining
from shapeloss.tasks.score import ScoreReport, explain_batch

_HOST = torch.device("cpu")


class ShapeModel(FittedModel):
    """A frozen spatial transformer and a PCA of aligned signed distance maps.

    Make one with `fit_shape_model` or `ShapeModel.load`. It has no trainable parameters. It
    computes on the device of its input, and stays where it is. Wherever it takes `spacing`, `None`
    means `ShapeModel.spacing`.

    Attributes:
        transformer: The spatial transformer (STN).
        basis: The mean shape, the modes and their standard deviations.
        summary: What the fit learnt about its masks.

    Examples:
        >>> import torch, shapeloss as sl
        >>> masks = [sl.synthetic.kidney_shape(seed, shape=(64, 64), spacing=(2.5, 2.5)).mask
        ...          for seed in range(12)]
        >>> shape_model = sl.fit_shape_model(masks, spacing=(2.5, 2.5), pose="moments", modes=3)
        >>> sdm = sl.signed_distance(torch.tensor(masks[0])[None, None], spacing=(2.5, 2.5))
        >>> code = shape_model.encode(sdm)
        >>> code.coefficients.shape, shape_model.decode(code, (64, 64)).shape
        (torch.Size([1, 3]), torch.Size([1, 1, 64, 64]))
    """

    @overload
    def refine(
        self,
        prediction: Tensor,
        *,
        spacing: Spacing | None = ...,
        labels: Labels = ...,
        strength: float = ...,
        report: Literal[False] = ...,
    ) -> Tensor: ...

    @overload
    def refine(
        self,
        prediction: Tensor,
        *,
        spacing: Spacing | None = ...,
        labels: Labels = ...,
        strength: float = ...,
        report: Literal[True],
    ) -> tuple[Tensor, list[RefineReport]]: ...

    def refine(
        self,
        prediction: Tensor,
        *,
        spacing: Spacing | None = None,
        labels: Labels = None,
        strength: float = 1.0,
        report: bool = False,
    ) -> Tensor | tuple[Tensor, list[RefineReport]]:
        """Correct what a network is less sure of than usual, and what breaks the known topology.

        Each organ is corrected on its own, in a crop, on the CPU. Voxels of classes that the model
        does not describe never change. A label map is equally sure of every voxel, so only its
        stray pieces, holes and gaps are mended. A model that rebuilds any structure of its own
        masks at a Dice under 0.75 changes nothing, and the report says so.

        Args:
            prediction: Logits or probabilities, `(B, C, *S)` or `(C, *S)`; or a label map,
                `(B, 1, *S)`, `(B, *S)` or `(*S)`. Floats are labels if they are whole numbers
                from 0 up, and perhaps -1 or -100 for ignored voxels. Float masks of 0 and 1 need
                the shape `(B, 1, *S)`, since a stack of them may be channels.
            spacing: `(D,)` or `(B, D)`.
            labels: The class or classes that the model describes, if they are not those of its fit.
                A joint model takes one entry for each structure.
            strength: How much the model's outline counts against the network's doubt. 0 changes
                nothing, and `math.inf` replaces each organ with its match.
            report: Whether to return a `RefineReport` for each case as well.

        Returns:
            A prediction of the same kind and shape, on the same device. Labels keep their type,
            logits and probabilities are float32 at least, and a `MetaTensor` keeps its metadata.
        """
        refined, reports = refine_batch(
            self.on(_HOST), prediction, spacing, labels, strength, Refining()
        )
        return (refined, reports) if report else refined

    def score(
        self,
        mask: Tensor,
        *,
        spacing: Spacing | None = None,
        labels: Labels = None,
        instances: int | None = None,
        check_position: bool = False,
    ) -> Tensor:
        """How unusual each case is, `(B,)`: about 1 if typical, and infinite if empty.

        It needs no ground truth, so it can flag failed segmentations: compare it with `threshold`.
        It is a score of the organs' shapes and sizes, plus about 3 for a wrong number
        of organs, pieces or holes. It is computed on the CPU.

        Args:
            mask: Label maps `(B, 1, *S)`, `(B, *S)` or `(*S)`. Floats are rounded. Logits and
                one-hot channels are refused.
            spacing: `(D,)` or `(B, D)`.
            labels: As for `refine`. A model without `structures` takes all positive labels.
            instances: How many organs each case should hold; by default as many as the masks of the
                fit. A model of crops, or of format 1, does not count organs without it.
            check_position: Whether an organ in an unusual place counts too, as a left kidney on the
                right does. The images must lie as those of the fit did.
        """
        reports = self.explain(
            mask, spacing=spacing, labels=labels, instances=instances, check_position=check_position
        )
        return torch.tensor([r.score for r in reports], dtype=torch.float32, device=mask.device)

    def explain(
        self,
        mask: Tensor,
        *,
        spacing: Spacing | None = None,
        labels: Labels = None,
        instances: int | None = None,
        check_position: bool = False,
    ) -> list[ScoreReport]:
        """Like `score`, but with a verdict and its reasons for each case."""
        return explain_batch(self.on(_HOST), mask, spacing, labels, check_position, instances)

    @torch.no_grad()
    def complete(
        self,
        partial: Tensor,
        *,
        labels: Labels = None,
        logits: Tensor | None = None,
        spacing: Spacing | None = None,
        axes: str | None = None,
        instances: int | None = None,
        ignore_index: int = -100,
    ) -> Tensor:
        """The whole anatomy as probabilities, from labels on a few voxels.

        It averages the plausible shapes that agree with the labels, and that lie as the organs of
        the fit did. Labelled voxels keep their label. Labels too far apart for one organ give
        several, and an organ with no label is an error. The `argmax` has about the organ's expected
        size, and no piece without a labelled voxel unless the model's masks call for it.

        Args:
            partial: `(B, *S)` or `(B, 1, *S)`, with `ignore_index` where nothing is known.
            labels: As for `refine`.
            logits: `(B, C, *S)`, as further evidence: from a network, or the logarithm of a random
                walker's probabilities.
            spacing: `(D,)` or `(B, D)`.
            axes: Where the array's axes point in the patient, such as `"RAS"`. It is required if
                the fit recorded its own. Otherwise it is refused, and the axes must be those of the
                fit's masks.
            instances: How many organs each image holds at least; by default as many as the masks of
                the fit. Give 2 for both kidneys with a model of single ones.
            ignore_index: The label of voxels that nobody labelled.

        Returns:
            Float32 `(B, C, *S)`, in which channel `k` is label `k`. Each of the model's labels has
            a channel, drawn or not.
        """
        with autocast_off(_HOST):
            job = Completion(
                self.on(_HOST), partial, labels, logits, spacing, axes, instances, ignore_index
            )
            return job.probabilities().to(partial.device)
