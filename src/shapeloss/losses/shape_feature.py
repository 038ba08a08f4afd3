"""The shape feature loss of Boussaid et al., eq. 2 to 5."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from shapeloss._utils.checks import Problem
from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import autocast_off, average, read_maps
from shapeloss.geometry.pose import parameter_names
from shapeloss.geometry.sampling import per_sample
from shapeloss.losses._batch import Batch, Request, TwoHeadedOutput
from shapeloss.losses._encoder import Align, Encoder
from shapeloss.losses._migrations import migrate_models
from shapeloss.losses._organs import Models
from shapeloss.losses._term import Measured, Norm, SegmentationLoss, magnitude, read_norm
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.shape_model.structures import Structures

Feature: TypeAlias = Literal["pose", "modes"]


class ShapeFeatureLoss(SegmentationLoss):
    """Compares the pose and the shape of each organ, through a model's frozen STN and its PCA.

    Boussaid et al., "Shape Feature Loss for Kidney Segmentation in 3D Ultrasound Images" (2021),
    eq. 2 to 5. Of signed distance maps `ŷ` and `y`,

        ‖φ(ŷ) - φ(y)‖₁,    φ(y) = [F_loc(y), Wᵀ (STN(y) - ȳ)]

    Translations count in the model's radius, rotations in radians, the scale as a logarithm, and
    coefficients in their standard deviations. Alone, it sums them; a `CompositeLoss` weights their
    mean. An organ that the target does not show whole is skipped. The features leave most of a map
    free, so pair them with a voxelwise term, as `ShapeLoss` does.

    It takes labels, with logits `(B, C, *S)` or a `TwoHeadedOutput`. `ŷ` is then the
    `soft_signed_distance` of the probabilities, or the second head's map. It also takes `ŷ` and `y`
    themselves: two floats of one shape `(B, one per structure, *S)` mean that, unless `sigmoid`.

    Args:
        model: A `ShapeModel`, or `{label or labels: ShapeModel}`.
        features: Which of them to compare.
        align: `"own"` is the paper's: each map is aligned by its own pose. `"target"` is ours.
            It aligns both by the target's, runs the STN's network once and with no gradient, and
            reads only a box around each organ. In a composite, it weights each mode by its
            standard deviation, or with `"l2"` by its variance.
        norm: `"l1"`, or `"l2"` for squared differences.
        spacing: `(D,)` or `(B, D)`. By default that of the fit.
        ignore_index: The label of voxels to leave out.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.
        require_head: Whether plain logits are an error in training, and nothing in validation.

    Attributes:
        names: The names of the terms: 7 for the pose (4 in 2D, none for aligned data), then `K`.

    Examples:
        >>> import torch, shapeloss as sl
        >>> masks = [sl.synthetic.kidney_shape(seed, shape=(32, 32)).mask for seed in range(12)]
        >>> shape_model = sl.fit_shape_model(masks, spacing=(4, 4), modes=3, pose="moments")
        >>> criterion, labels = sl.ShapeFeatureLoss(shape_model), torch.tensor(masks[0])[None, None]
        >>> criterion(8.0 * labels - 4, labels)
        tensor(0.)
        >>> sdm = sl.signed_distance(labels, spacing=(4, 4))
        >>> criterion.names[criterion.terms(sdm.roll(2, dims=3), sdm).argmax()]
        'translation_1'
    """

    advice = (
        "The shape features act only on organs that the target shows whole: see coverage(). "
        "Check the spacing and the labels, or use larger patches."
    )
    _columns: Tensor
    _shares: Tensor
    _hinge_units: Tensor

    def __init__(
        self,
        model: Models | Encoder,
        *,
        features: Sequence[Feature] = ("pose", "modes"),
        align: Align = "own",
        norm: Norm = "l1",
        spacing: Spacing | None = None,
        ignore_index: int = -100,
        sigmoid: bool = False,
        require_head: bool = False,
    ) -> None:
        super().__init__(spacing=spacing, ignore_index=ignore_index, sigmoid=sigmoid)
        if not features or not set(features) <= {"pose", "modes"}:
            raise ValueError(f"features must list 'pose', 'modes' or both, but is {features!r}.")
        organs = self.hold(model.organs if isinstance(model, Encoder) else model)
        self.encoder = model if isinstance(model, Encoder) else Encoder(organs, align)
        self.features, self.align, self.norm = tuple(features), self.encoder.align, read_norm(norm)
        self.require_head, self.reach = require_head, organs.reach

        width = len(parameter_names(organs.dims)) + max(one.num_modes for one in organs.models)
        power = 0 if self.align == "own" else 1 if norm == "l1" else 2
        names, columns, shares = [], [], []
        for index, (one, prefix) in enumerate(zip(organs.models, organs.prefixes, strict=True)):
            own = [column for f in features for column in _describe(one, f, power)]
            names += [prefix + name for name, _, _ in own]
            columns += [index * width + column for _, column, _ in own]
            shares += [share / len(own) / len(organs.models) for _, _, share in own]
        if not names:
            raise ValueError("A model fitted with pose='none' has no pose terms. Add other groups.")
        self.names = tuple(names)
        self.register_state("_activity", torch.ones(len(names), dtype=torch.float32), saved=False)
        self.register_state("_columns", torch.tensor(columns), saved=False)
        self.register_state("_shares", torch.tensor(shares, dtype=torch.float32), saved=False)
        sizes = [one.frame.truncation * one.frame.volume for one in organs.models]
        units = torch.tensor(organs.per_structure(sizes), dtype=torch.float32)
        self.register_state("_hinge_units", units, saved=False)

    def request(self, batch: Batch) -> Request:
        """With one head, the probabilities of the models' labels."""
        return Request(channels=self.encoder.organs.channels(batch) if batch.sdm is None else ())

    def compute(self, batch: Batch) -> Measured:
        """Each sample's features."""
        if batch.sdm is None and self.require_head:
            return self.without_head(batch)
        return self._compare(batch, self.encoder.organs.by_model(batch))

    def combine(self, values: Tensor) -> Tensor:
        """The mean over the models of each model's mean."""
        return (values * self._shares).sum()

    def hinge(self, batch: Batch) -> Tensor:
        """How far a second head's maps miss the labels' sign, per organ: 0 for the true SDM."""
        structures, spacing = self.encoder.organs.structures(batch), batch.spacing
        sdm = batch.predicted_distances(len(structures))
        # No voxel's centre is nearer to a surface than half a step.
        margin = per_sample(spacing.amin(1) / 2, sdm)
        shortfall = (margin + torch.where(batch.inside(structures), sdm, -sdm)).relu()
        sums = batch.mask(shortfall, structures).flatten(2).sum(2)
        return (sums * spacing.prod(1, keepdim=True) / self._hinge_units).mean()

    def forward(
        self,
        output: Tensor | TwoHeadedOutput,
        labels: Tensor,
        *,
        spacing: Spacing | None = None,
        weight_map: Any = None,
    ) -> Tensor:
        """Eq. 2: the sum of the terms, each averaged over the samples that are not skipped."""
        if weight_map is None and self._are_maps(output, labels):
            assert isinstance(output, Tensor)
            return self._total(average(*self.measure(output, labels, spacing=spacing))[0])
        return super().forward(output, labels, spacing=spacing, weight_map=weight_map)

    def terms(self, sdm: Tensor, target_sdm: Tensor, *, spacing: Spacing | None = None) -> Tensor:
        """Eq. 5, of two SDMs: one term per feature, `(B, 7 + K)`, zero for a skipped sample."""
        return self.measure(sdm, target_sdm, spacing=spacing)[0]

    def measure(
        self, sdm: Tensor, target_sdm: Tensor, *, spacing: Spacing | None = None
    ) -> tuple[Tensor, Tensor]:
        """The `terms`, and booleans for those not skipped: what `UncertaintyWeighting` takes."""
        organs = self.encoder.organs
        sdm = read_maps(sdm, "sdm", organs.dims, sum(organs.sizes))
        target_sdm = read_maps(target_sdm, "target_sdm", organs.dims, sum(organs.sizes))
        if target_sdm.shape != sdm.shape:
            raise ValueError(
                f"sdm and target_sdm must have one shape, but have {tuple(sdm.shape)} and "
                f"{tuple(target_sdm.shape)}."
            )
        if len(sdm) == 0:
            nothing = sdm.sum().expand(0, len(self.names))
            return nothing, nothing.bool()
        # Each map is a region of its own, and belongs to the models by its position.
        output, target_sdm = TwoHeadedOutput(sdm, sdm), target_sdm.detach().to(sdm.dtype)
        batch = self.read(output, target_sdm < 0, spacing=spacing, sigmoid=True, ignore_index=-100)
        starts = [sum(organs.sizes[:index]) for index in range(len(organs.sizes) + 1)]
        structures = [batch.classes[starts[n] : starts[n + 1]] for n in range(len(organs.sizes))]
        with autocast_off(sdm.device):
            organs.require_units(batch)
            self._require_distances(batch, target_sdm)
            values, used = self._compare(batch, structures, target_sdm)
        assert used is not None
        return batch.checked(values), used

    def coverage(self, *, reset: bool = False) -> dict[str, float]:
        """The shares of this rank's training samples with the organ whole, absent, cut or misfit.

        Each instance of a paired organ counts. Only whole organs get the features; a misfit is in
        pieces, or unlike the model. This waits for the device, so call it once an epoch.

        Args:
            reset: Whether to start counting anew.
        """
        return self.encoder.coverage.shares(reset)

    def _compare(
        self, batch: Batch, structures: list[Structures], target_sdm: Tensor | None = None
    ) -> Measured:
        differences, whole = self.encoder.differences(batch, structures, target_sdm)
        means, counts = average(magnitude(differences, self.norm), whole[..., None], dim=1)
        used = (counts > 0).expand_as(means).flatten(1).index_select(1, self._columns)
        return Measured(means.flatten(1).index_select(1, self._columns), used)

    def _total(self, means: Tensor) -> Tensor:
        return means.sum()

    def _are_maps(self, output: Any, labels: Any) -> bool:
        if self.sigmoid or self._outer is not None:
            return False
        return (
            isinstance(output, Tensor)
            and isinstance(labels, Tensor)
            and labels.is_floating_point()
            and labels.ndim == output.ndim
            and labels.shape[1:2] == output.shape[1:2] == (sum(self.encoder.organs.sizes),)
        )

    def _require_distances(self, batch: Batch, sdm: Tensor) -> None:
        """In a mask, or in a map that is positive inside, every organ would be skipped."""
        lowest, highest = sdm.masked_fill(sdm == self.ignore_index, math.inf).amin(), sdm.amax()
        mask = (lowest == 0) | ((lowest > 0) & (lowest < highest) & (highest <= 1))
        batch.require(~mask[None], Problem.MASK_AS_SDM, lowest[None])
        ends: Any = (..., *[slice(None, None, max(n - 1, 1)) for n in sdm.shape[2:]])
        # No organ holds every corner of an image that is larger than itself.
        volume = max([model.frame.volume for model in self.encoder.organs.models])
        roomy = batch.spacing.prod(1) * sdm[0, 0].numel() > volume
        corners, peaks = sdm[ends].flatten(2).amax(2), sdm.flatten(2).amax(2)
        batch.require(~((corners < 0) & (peaks > 0) & roomy[:, None]), Problem.INVERTED_SDM, peaks)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        migrate_models(self, state_dict, prefix, {"model.": self.encoder.organs.models[0]})
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def shape_feature_loss(
    sdm: Tensor,
    target_sdm: Tensor,
    model: FittedModel,
    *,
    spacing: Spacing | None = None,
    norm: Norm = "l1",
) -> Tensor:
    """`ShapeFeatureLoss` as a function. It prepares the model anew, so in a loop use the module."""
    return ShapeFeatureLoss(model, norm=norm)(sdm, target_sdm, spacing=spacing)


def _describe(model: FittedModel, feature: Feature, power: int) -> list[tuple[str, int, float]]:
    """Each value's name, its column among the model's differences, and its weight, of mean 1.

    A mode's weight is its standard deviation to the `power`.
    """
    pose = parameter_names(model.frame.dims)
    if feature == "pose":
        posed = model.transformer.method != "none"
        return [(name, column, 1.0) for column, name in enumerate(pose) if posed]
    sizes = model.basis.deviations**power
    shares = (sizes / sizes.mean()).tolist()
    return [(f"mode_{n}", len(pose) + n, share) for n, share in enumerate(shares)]
