"""A shape model in MONAI's post-processing. Needs the extra `[monai]`."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from shapeloss._utils.extras import needs_extra
from shapeloss.api import ShapeModel

with needs_extra("monai"):
    from monai.config import KeysCollection
    from monai.data import MetaTensor
    from monai.transforms import MapTransform


class ShapeRefined(MapTransform):
    """`ShapeModel.refine` as a dictionary transform, for one case `(C, *S)` in a `Compose`.

    Put it first, where it sees the logits. It also takes probabilities, and a label map `(1, *S)`.
    The result keeps its metadata. The `RefineReport` of `"pred"` goes under `"pred_refine_report"`.

    Args:
        keys: The predictions.
        shape_model: A fitted model.
        spacing: By default it is read from a `MetaTensor`'s affine, and is otherwise the fit's.
        labels: As for `ShapeModel.refine`.
        strength: Likewise.
        allow_missing_keys: As for every `MapTransform`.

    Examples:
        >>> import shapeloss as sl
        >>> masks = [sl.synthetic.kidney_shape(seed, shape=(48, 48)).mask for seed in range(8)]
        >>> transform = ShapeRefined("pred", sl.fit_shape_model(masks, pose="moments"))
        >>> labels = torch.tensor(masks[0])[None].float()
        >>> labels[0, 0, 0] = 1
        >>> transform({"pred": labels})["pred_refine_report"].removed
        {1: 1}
    """

    def __init__(
        self,
        keys: KeysCollection,
        shape_model: ShapeModel,
        *,
        spacing: Sequence[float] | None = None,
        labels: int | Sequence[int] | Sequence[Sequence[int]] | None = None,
        strength: float = 1.0,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.shape_model, self.spacing = shape_model, spacing
        self.labels, self.strength = labels, strength

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result, dims = dict(data), self.shape_model.frame.dims
        for key in self.key_iterator(result):
            prediction = torch.as_tensor(result[key])
            if prediction.ndim != dims + 1:
                raise ValueError(
                    f"{key!r} must be one case (C, *S) with {dims} spatial axes, but has the shape "
                    f"{tuple(prediction.shape)}. Split a batch with decollate_batch."
                )
            if len(prediction) > 1 and not prediction.is_floating_point():
                prediction = prediction.float()  # one-hot, and no batch of label maps
            result[key], (result[f"{key}_refine_report"],) = self.shape_model.refine(
                prediction,
                spacing=self._spacing_of(prediction),
                labels=self.labels,
                strength=self.strength,
                report=True,
            )
        return result

    def _spacing_of(self, prediction: torch.Tensor) -> Sequence[float] | None:
        if self.spacing is not None or not isinstance(prediction, MetaTensor):
            return self.spacing
        affine, dims = prediction.affine, prediction.ndim - 1
        steps = affine[:-1, :dims].norm(dim=0).tolist()
        # MONAI gives the identity to whatever came without a geometry, such as a PNG.
        unplaced = torch.equal(affine, torch.eye(len(affine)).to(affine))
        if unplaced and self.shape_model.summary.spacing != tuple(steps):
            raise ValueError(
                "The prediction's affine is the identity, so its spacing may be unknown. "
                f"Pass spacing= to ShapeRefined: {tuple(steps)} if that is the true one."
            )
        return steps
