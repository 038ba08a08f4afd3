"""Where nnU-Net finds the trainers. It unloads this module, so a class here would not pickle."""

from shapeloss.integrations.nnunet.trainer import (
    nnUNetTrainerShapeLoss,
    nnUNetTrainerShapeLossPaper,
)

__all__ = ["nnUNetTrainerShapeLoss", "nnUNetTrainerShapeLossPaper"]
