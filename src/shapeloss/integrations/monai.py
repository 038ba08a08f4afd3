"""A shape model in MONAI's post-processing. Needs the extra `[monai]`."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from shapeloss._utils.extras import needs_extra
from shapeloss._utils.spacing import Spacing
from shapeloss.api import ShapeModel
from shapeloss.inputs.classes import Labels
from shapeloss.losses._organs import common_spacing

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
        shape_model: A fitted model, or `{label or tuple of labels: model}`. Several models refine
            in turn, each with its key as `labels`. The report is then `{key: RefineReport}`.
        spacing: By default it is read from a `MetaTensor`'s affine, and is otherwise the fit's.
        labels: As for `ShapeModel.refine`, with a single model.
        strength: As for `ShapeModel.refine`.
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
        shape_model: ShapeModel | Mapping[Any, ShapeModel],
        *,
        spacing: Sequence[float] | None = None,
        labels: Labels = None,
        strength: float = 1.0,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.shape_model, self.spacing = shape_model, spacing
        self.labels, self.strength = labels, strength
        if isinstance(shape_model, Mapping) and labels is not None:
            raise ValueError("The keys of shape_model are the labels, so leave labels out.")
        if len({model.frame.dims for _, model in self._models}) != 1:
            raise ValueError("shape_model must hold at least one model, and not mix 2D with 3D.")

    @property
    def _models(self) -> list[tuple[Any, ShapeModel]]:
        if isinstance(self.shape_model, Mapping):
            return list(self.shape_model.items())
        return [(self.labels, self.shape_model)]

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result, dims = dict(data), self._models[0][1].frame.dims
        for key in self.key_iterator(result):
            prediction = torch.as_tensor(result[key])
            if prediction.ndim != dims + 1:
                raise ValueError(
                    f"{key!r} must be one case (C, *S) with {dims} spatial axes, but has the shape "
                    f"{tuple(prediction.shape)}. Split a batch with decollate_batch."
                )
            if len(prediction) > 1 and not prediction.is_floating_point():
                prediction = prediction.float()  # one-hot, and no batch of label maps
            spacing, reports = self._spacing_of(prediction), []
            for labels, model in self._models:
                prediction, (report,) = model.refine(
                    prediction, spacing=spacing, labels=labels, strength=self.strength, report=True
                )
                reports.append(report)
            result[key] = prediction
            result[f"{key}_refine_report"] = (
                dict(zip(self.shape_model, reports, strict=True))
                if isinstance(self.shape_model, Mapping)
                else reports[0]
            )
        return result

    def _spacing_of(self, prediction: torch.Tensor) -> Spacing:
        if self.spacing is not None:
            return self.spacing
        if not isinstance(prediction, MetaTensor):
            return common_spacing([model.default_spacing() for _, model in self._models])
        affine, dims = prediction.affine, prediction.ndim - 1
        steps = affine[:-1, :dims].norm(dim=0).tolist()
        # MONAI gives the identity to whatever came without a geometry, such as a PNG.
        unplaced = torch.equal(affine, torch.eye(len(affine)).to(affine))
        if unplaced and any(model.summary.spacing != tuple(steps) for _, model in self._models):
            raise ValueError(
                "The prediction's affine is the identity, so its spacing may be unknown. "
                f"Pass spacing= to ShapeRefined: {tuple(steps)} if that is the true one."
            )
        return steps
