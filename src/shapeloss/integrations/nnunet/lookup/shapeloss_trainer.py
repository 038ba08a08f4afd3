"""Where nnU-Net finds the trainer. It unloads this module, so a class here would not pickle."""

from shapeloss.integrations.nnunet.trainer import nnUNetTrainerShapeLoss

__all__ = ["nnUNetTrainerShapeLoss"]
