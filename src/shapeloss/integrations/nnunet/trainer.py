"""nnU-Net's trainer, with shape models that it fits on the fold's training labels."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

from shapeloss._utils.extras import needs_extra
from shapeloss.integrations.nnunet.loss import Labels, StockPlusShape
from shapeloss.integrations.nnunet.organs import Organs
from shapeloss.shape_model.fit.pipeline import fit_shape_model
from shapeloss.shape_model.model import ShapeModel

with needs_extra("nnunet"):
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

MIN_ORGANS = 4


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
        self.optimizer.register_state_dict_post_hook(self._save_loss)
        self.optimizer.register_load_state_dict_pre_hook(self._load_loss)

    def load_checkpoint(self, filename_or_checkpoint: dict[str, Any] | str) -> None:
        """Resume, with the shape models that the training began with."""
        self._resuming = True
        super().load_checkpoint(filename_or_checkpoint)

    def on_train_epoch_end(self, train_outputs: list[dict[str, Any]]) -> None:
        """Log how often a patch held each organ whole."""
        super().on_train_epoch_end(train_outputs)
        for labels, criterion in zip(self.loss.structures, self.loss.criteria, strict=True):
            shares = criterion.coverage(reset=True).items()
            text = ", ".join(f"{share:.0%} {sight.split('/')[-1]}" for sight, share in shares)
            self.print_to_log_file(f"Label {_name(labels)} in the patches: {text}")

    def _save_loss(self, optimizer: Any, state: dict[str, Any]) -> None:
        state["shape_loss"] = self.loss.criteria.state_dict()

    def _load_loss(self, optimizer: Any, state: dict[str, Any]) -> None:
        self.loss.criteria.load_state_dict(state.pop("shape_loss"))

    def _build_loss(self) -> StockPlusShape:
        if not self._resuming:
            self._save_models(self._fit_models())
        steps = self.num_iterations_per_epoch * min(self.num_epochs, 100)
        return StockPlusShape(
            super()._build_loss(),
            self._load_models(),
            regions=self._regions(),
            ignore_label=self.label_manager.ignore_label,
            **{"ramp_steps": steps // 10, **self.loss_options},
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

    def _training_labels(self) -> Iterator[tuple[str, np.ndarray]]:
        cases, _ = self.do_split()
        dataset = self.dataset_class(self.preprocessed_dataset_folder, cases)
        for case in sorted(cases):
            segmentation = dataset.load_case(case)[1][0]
            if len(self.configuration_manager.patch_size) == 3:
                yield case, segmentation
            elif len(segmentation) == 1:
                yield case, segmentation[0]
            else:
                raise ValueError(
                    f"The configuration {self.configuration_name} trains on slices of volumes, "
                    "and an organ's slices share no one shape. Use 3d_fullres or 3d_lowres."
                )

    def _fit_models(self) -> dict[Labels, ShapeModel]:
        spacing, ignored = self.configuration_manager.spacing, self.label_manager.ignore_label
        collections = [Organs(labels, spacing, ignored) for labels in self._structures()]
        for case, segmentation in self._training_labels():
            wanting = [organs for organs in collections if not organs.full]
            if not wanting:
                break
            for organs in wanting:
                organs.add(case, segmentation)

        reports = []
        for organs in collections:
            organs.drop_odd_sizes()
            counts = {"whole": len(organs.masks), **organs.left_out}
            found = ", ".join(f"{count} {kind}" for kind, count in counts.items())
            reports.append(f"Label {_name(organs.labels)} in the training cases: {found}")
            self.print_to_log_file(reports[-1])
        usable = [organs for organs in collections if len(organs.masks) >= MIN_ORGANS]
        if not usable or (self.structures is not None and len(usable) < len(collections)):
            raise ValueError(
                f"A shape model needs {MIN_ORGANS} whole organs. {'. '.join(reports)}. "
                "Choose other structures, or train with nnUNetTrainer."
            )
        return {organs.labels: self._fit_model(organs) for organs in usable}

    def _fit_model(self, organs: Organs) -> ShapeModel:
        model = fit_shape_model(
            list(organs.masks.values()),
            spacing=organs.spacing,
            names=list(organs.masks),
            **{"device": self.device, "progress": self.local_rank == 0, **self.fit_options},
        )
        self.print_to_log_file(
            f"Label {_name(organs.labels)} gets a shape model of {model.num_modes} modes, which "
            f"rebuilds held-out organs at a Dice of {model.summary.held_out_dice.mean():.3f}"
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
