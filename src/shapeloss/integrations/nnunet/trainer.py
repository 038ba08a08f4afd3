"""nnU-Net's trainer, with shape models that it fits on the fold's training labels."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from shapeloss._utils.extras import needs_extra
from shapeloss.api import ShapeModel
from shapeloss.integrations.nnunet.census import Census
from shapeloss.integrations.nnunet.checkpoint import count_models, save_with
from shapeloss.integrations.nnunet.labels import Labelling, Labels, name_of
from shapeloss.integrations.nnunet.loss import SupervisedShapeLoss
from shapeloss.integrations.nnunet.models import MAX_CASES, fit_models, load_models, remove_models
from shapeloss.integrations.nnunet.network import TwoHeadedUNet
from shapeloss.losses._term import Loss
from shapeloss.losses.shape import ShapeLoss

with needs_extra("nnunet"):
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    from shapeloss.integrations.nnunet.dice import StockDiceCrossEntropy
    from shapeloss.integrations.nnunet.padding import KeepPadding

_SLICES = (
    "This configuration trains on slices of volumes, and an organ's slices share no one shape. "
    "Use 3d_fullres or 3d_lowres."
)


class nnUNetTrainerShapeLoss(nnUNetTrainer):
    """nnU-Net's training with `ShapeLoss`. The network stays as the plans have it.

    Every label gets the terms that need no model, and a few get a model and its features too.
    To change an attribute, subclass, as with any of nnU-Net's trainers.

    Attributes:
        structures: The labels, or tuples of labels, that must get a shape model. By default the
            trainer chooses the labels or regions that are most often whole and fit into a patch.
        max_models: How many it chooses at most.
        fit_options: Keywords for `fit_shape_model`.
        loss_options: Keywords for `ShapeLoss`.
    """

    structures: Sequence[int | Sequence[int]] | None = None
    max_models = 4
    fit_options: Mapping[str, Any] = {}
    loss_options: Mapping[str, Any] = {}

    _models: dict[Labels, ShapeModel]
    _checkpoint: str | None = None

    def initialize(self) -> None:
        """Build everything, and tie the loss to the optimiser, which nnU-Net steps and saves."""
        self._models = self._fit_models() if self._checkpoint is None else self._resume_models()
        super().initialize()
        if variances := list(self.loss.parameters()):
            self.optimizer.add_param_group({"params": variances, "weight_decay": 0})
        save_with(self.optimizer, self.loss.shape)

    def get_training_transforms(self, *arguments: Any, **options: Any) -> KeepPadding:
        """nnU-Net's augmentation. The loss also learns where the scan ends."""
        transforms = super().get_training_transforms(*arguments, **options)
        return KeepPadding(getattr(transforms, "transforms", [transforms]))

    def load_checkpoint(self, filename_or_checkpoint: str) -> None:
        """Resume, with the shape models that the training began with."""
        self._checkpoint = filename_or_checkpoint
        super().load_checkpoint(filename_or_checkpoint)

    def on_train_epoch_end(self, train_outputs: list[dict[str, Any]]) -> None:
        """Log how often a patch held each organ whole, and raise what made a loss NaN."""
        super().on_train_epoch_end(train_outputs)
        self.loss.check()
        shares = self.loss.shape.coverage(reset=True)
        for labels in self._models:
            prefix = name_of(self._labelling.classes(labels)) + "/"
            own = {k.removeprefix(prefix): v for k, v in shares.items() if k.startswith(prefix)}
            text = ", ".join(f"{share:.0%} {status}" for status, share in own.items())
            self.print_to_log_file(f"Label {name_of(labels)} in the patches: {text}")

    @property
    def _labelling(self) -> Labelling:
        return Labelling.of(self.label_manager)

    @property
    def _models_by_class(self) -> dict[Labels, ShapeModel]:
        return {self._labelling.classes(labels): model for labels, model in self._models.items()}

    def _build_loss(self) -> SupervisedShapeLoss:
        stock = super()._build_loss()
        deep = self.enable_deep_supervision
        steps = self.num_iterations_per_epoch * min(self.num_epochs, 100)
        shape = self._shape_loss(
            base=self._base_loss(stock.loss if deep else stock),
            **self._labelling.options,
            **{
                "ramp_steps": steps // 10,
                "spacing": self.configuration_manager.spacing,
                **self.loss_options,
            },
        )
        weights = stock.weight_factors if deep else [1]
        return SupervisedShapeLoss(shape, weights, self._labelling).to(self.device)

    def _shape_loss(self, **options: Any) -> ShapeLoss:
        return ShapeLoss(self._models_by_class or None, **options)

    def _base_loss(self, stock: nn.Module) -> Loss:
        labelling = self._labelling
        if super()._build_loss.__func__ is not nnUNetTrainer._build_loss:  # another parent's loss
            return lambda logits, labels: stock(logits, labelling.restore(labels))
        return StockDiceCrossEntropy(
            ddp=self.is_ddp,
            has_ignore_label=labelling.ignore_label is not None,
            batch_dice=self.configuration_manager.batch_dice,
            **labelling.options,
        )

    def _fit_models(self) -> dict[Labels, ShapeModel]:
        folder, structures = Path(self.output_folder), self._labelling.structures(self.structures)
        patch, spacing = self.configuration_manager.patch_size, self.configuration_manager.spacing
        remove_models(folder)
        if len(patch) == 2 and self.plans_manager.original_median_shape_after_transp[0] > 1:
            reasons = dict.fromkeys(structures, _SLICES)
        else:
            shared = {k: v for k, v in self.fit_options.items() if k in ("keep_cut", "instances")}
            reasons = fit_models(
                folder,
                self._training_labels(),
                structures,
                Census(patch, spacing, self._labelling.ignore_label, **shared),
                self.max_models if self.structures is None else None,
                {"device": self.device, "progress": self.local_rank == 0, **self.fit_options},
            )
        models = load_models(folder, structures)
        refusals = _explain({s: reason for s, reason in reasons.items() if s not in models})
        for line in [_describe(*pair) for pair in models.items()] + refusals:
            self.print_to_log_file(line)
        self._require(models, refusals)
        return models

    def _require(self, models: Mapping[Labels, ShapeModel], refusals: list[str]) -> None:
        if self.structures is not None and refusals:
            remedy = "Take such labels out of structures, or leave structures unset."
            raise ValueError("\n".join([*refusals, remedy]))

    def _resume_models(self) -> dict[Labels, ShapeModel]:
        assert self._checkpoint is not None
        models = load_models(Path(self.output_folder), self._labelling.structures(self.structures))
        if len(models) != (count := count_models(self._checkpoint)):
            raise FileNotFoundError(
                f"The checkpoint needs its {count} shape_model_*.safetensors files, but "
                f"{self.output_folder} holds {len(models)} of this trainer's structures. "
                "Copy them there too, or start a new training."
            )
        return models

    def _training_labels(self) -> Iterator[tuple[str, np.ndarray]]:
        cases, _ = self.do_split()
        dataset = self.dataset_class(self.preprocessed_dataset_folder, cases)
        flat = len(self.configuration_manager.patch_size) == 2
        # Names often follow hospitals, so the first few would be no fair sample.
        for case in random.Random(0).sample(sorted(cases), min(len(cases), MAX_CASES)):
            labels = np.asarray(dataset.load_case(case)[1][0])
            yield case, labels[0] if flat else labels


class nnUNetTrainerShapeLossPaper(nnUNetTrainerShapeLoss):
    """The system of Boussaid et al.: nnU-Net with a second head, trained by `ShapeLoss.paper`.

    The head predicts a signed distance map for each structure that has a model. It exists only in
    training. The attributes are those of `nnUNetTrainerShapeLoss`.
    """

    build_network_architecture: Callable[..., nn.Module]
    _head: nn.Module

    def initialize(self) -> None:
        """Add the head before nnU-Net compiles the network, and gives it to SGD and to DDP."""
        build = self.build_network_architecture

        @wraps(build)  # nnU-Net reads the signature
        def with_head(*arguments: Any, **options: Any) -> TwoHeadedUNet:
            network = TwoHeadedUNet(build(*arguments, **options), self._models_by_class)
            self._head = network.head
            return network

        # On this trainer only: prediction calls the class's static method, for the plain network.
        self.build_network_architecture = with_head
        try:
            super().initialize()
        finally:
            del self.build_network_architecture
        save_with(self.optimizer, self._head, "distance_head")

    def _shape_loss(self, **options: Any) -> ShapeLoss:
        return ShapeLoss.paper(self._models_by_class, **options)

    def _require(self, models: Mapping[Labels, ShapeModel], refusals: list[str]) -> None:
        if not models:
            cause = "The paper's loss needs a shape model, but no label has one."
            remedy = "Or train with nnUNetTrainerShapeLoss, which needs none."
            raise ValueError("\n".join([cause, *refusals, remedy]))
        super()._require(models, refusals)


def _describe(labels: Labels, model: ShapeModel) -> str:
    return (
        f"Label {name_of(labels)} gets a shape model, of {len(model.summary.names)} organs. Its "
        f"{model.num_modes} modes rebuild held-out ones at a Dice of "
        f"{model.summary.held_out_dice.mean():.3f}"
    )


def _explain(reasons: Mapping[Labels, str]) -> list[str]:
    """One line for each reason."""
    names = defaultdict(list)
    for labels, reason in reasons.items():
        names[reason].append(name_of(labels))
    return [f"No shape model for label {', '.join(own)}. {why}" for why, own in names.items()]
