"""nnU-Net's trainer, with shape models that it fits on the fold's training labels."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

from shapeloss._utils.extras import needs_extra
from shapeloss.integrations.nnunet.checkpoint import save_with
from shapeloss.integrations.nnunet.loss import Labels, StockPlusShape
from shapeloss.shape_model.fit.label_maps import LabelMap
from shapeloss.shape_model.fit.pipeline import fit_shape_model
from shapeloss.shape_model.fit.selection import TooFewOrgans, describe_left_out
from shapeloss.shape_model.model import ShapeModel

with needs_extra("nnunet"):
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    from shapeloss.integrations.nnunet.padding import PADDING, KeepPadding

# Fewer organs hardly show how one varies. More cases add little to a few dozen modes.
MIN_ORGANS, MAX_CASES = 4, 300


class nnUNetTrainerShapeLoss(nnUNetTrainer):
    """nnU-Net's training with the shape terms added. The network stays as the plans have it.

    To change an attribute, subclass, as with any of nnU-Net's trainers.

    Attributes:
        structures: The labels, or tuples of labels, that get a shape model. By default each
            foreground label, or each region, that is whole in enough training cases.
        fit_options: Keywords for `fit_shape_model`.
        loss_options: Keywords for `ShapeLoss`.
    """

    structures: Sequence[int | Sequence[int]] | None = None
    fit_options: Mapping[str, Any] = {}
    loss_options: Mapping[str, Any] = {}

    _resuming = False

    def initialize(self) -> None:
        """Build everything, and tie the loss to the optimiser, which nnU-Net steps and saves."""
        super().initialize()
        if learnable := list(self.loss.parameters()):
            self.optimizer.add_param_group({"params": learnable})
        save_with(self.optimizer, self.loss.shape)

    def get_training_transforms(self, *arguments: Any, **options: Any) -> KeepPadding:
        """nnU-Net's augmentation. The loss also learns where the scan ends."""
        transforms = super().get_training_transforms(*arguments, **options)
        return KeepPadding(getattr(transforms, "transforms", [transforms]))

    def load_checkpoint(self, filename_or_checkpoint: dict[str, Any] | str) -> None:
        """Resume, with the shape models that the training began with."""
        self._resuming = True
        super().load_checkpoint(filename_or_checkpoint)

    def on_train_epoch_end(self, train_outputs: list[dict[str, Any]]) -> None:
        """Log how often a patch held each organ whole, and raise what made a loss NaN."""
        super().on_train_epoch_end(train_outputs)
        self.loss.check()
        for labels, shares in self.loss.coverage().items():
            text = ", ".join(f"{share:.0%} {status}" for status, share in shares.items())
            self.print_to_log_file(f"Label {_name(labels)} in the patches: {text}")

    def _build_loss(self) -> StockPlusShape:
        if not self._resuming:
            self._save_models(self._fit_models())
        steps = self.num_iterations_per_epoch * min(self.num_epochs, 100)
        return StockPlusShape(
            super()._build_loss(),
            self._load_models(),
            regions=self._regions(),
            ignore_label=self.label_manager.ignore_label,
            **{
                "ramp_steps": steps // 10,
                "spacing": self.configuration_manager.spacing,
                **self.loss_options,
            },
        ).to(self.device)

    def _regions(self) -> list[Labels] | None:
        regions = self.label_manager.foreground_regions if self.label_manager.has_regions else None
        return regions and [_labels(region) for region in regions]

    def _structures(self) -> list[Labels]:
        regions, known = self._regions(), [int(n) for n in self.label_manager.foreground_labels]
        if self.structures is None:
            return regions or [(label,) for label in known]
        chosen = [_labels(structure) for structure in self.structures]
        if regions and not (chosen and set(chosen) <= set(regions)):
            raise ValueError(f"structures must be among the regions {regions}, but are {chosen}.")
        if not chosen or not all(labels and set(labels) <= set(known) for labels in chosen):
            raise ValueError(f"structures must be made of the labels {known}, but are {chosen}.")
        return chosen

    def _training_labels(self) -> Iterator[LabelMap]:
        cases, _ = self.do_split()
        dataset = self.dataset_class(self.preprocessed_dataset_folder, cases)
        for case in sorted(cases)[:MAX_CASES]:
            segmentation = dataset.load_case(case)[1][0]
            if len(self.configuration_manager.patch_size) == 2 and len(segmentation) > 1:
                raise ValueError(
                    f"The configuration {self.configuration_name} trains on slices of volumes, "
                    "and an organ's slices share no one shape. Use 3d_fullres or 3d_lowres."
                )
            yield LabelMap(segmentation, name=case)

    def _fit_models(self) -> dict[Labels, ShapeModel]:
        models, refusals = {}, []
        for labels in self._structures():
            try:
                models[labels] = self._fit_model(labels)
            except TooFewOrgans as error:
                refusals.append(f"Label {_name(labels)} gets no shape model. {error}")
                self.print_to_log_file(refusals[-1])
        if not models or (self.structures is not None and refusals):
            raise ValueError(
                f"A shape model needs {MIN_ORGANS} whole organs. {' '.join(refusals)} "
                "Choose other structures, or train with nnUNetTrainer."
            )
        return models

    def _fit_model(self, labels: Labels) -> ShapeModel:
        hidden = [n for n in (PADDING, self.label_manager.ignore_label) if n is not None]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The fit left out")  # the log says so
            model = fit_shape_model(
                self._training_labels(),
                structures=[labels],
                spacing=self.configuration_manager.spacing,
                ignore_index=hidden,
                **{"device": self.device, "progress": self.local_rank == 0, **self.fit_options},
            )
        summary = model.summary
        found = f"{len(summary.names)} whole organs"
        if summary.left_out:
            found += f", and left out {describe_left_out(summary.left_out)}"
        if len(summary.names) < MIN_ORGANS:
            raise TooFewOrgans(f"The fit found {found}.")
        self.print_to_log_file(
            f"Label {_name(labels)}: the fit found {found}. Its {model.num_modes} modes rebuild "
            f"held-out organs at a Dice of {summary.held_out_dice.mean():.3f}"
        )
        return model

    def _save_models(self, models: Mapping[Labels, ShapeModel]) -> None:
        # Every rank has fitted, so that none waits here past NCCL's timeout. All use rank 0's fit.
        if self.local_rank == 0:
            for stale in Path(self.output_folder).glob("shape_model_*.safetensors"):
                stale.unlink()
            for labels, model in models.items():
                model.save(self._model_path(labels))
        if self.is_ddp:
            dist.barrier()

    def _load_models(self) -> dict[Labels, ShapeModel]:
        paths = {labels: self._model_path(labels) for labels in self._structures()}
        models = {labels: ShapeModel.load(path) for labels, path in paths.items() if path.exists()}
        if not models:
            raise FileNotFoundError(
                f"The checkpoint needs its shape_model_*.safetensors files in {self.output_folder}."
                " Copy them there too, or start a new training."
            )
        return models

    def _model_path(self, labels: Labels) -> Path:
        return Path(self.output_folder, f"shape_model_{_name(labels)}.safetensors")


def _labels(structure: int | Sequence[int]) -> Labels:
    return tuple(sorted({int(label) for label in np.atleast_1d(structure)}))


def _name(labels: Labels) -> str:
    return "+".join(map(str, labels))
