"""The losses as functions, with no state."""

from shapeloss.losses.amplification import amplified_cross_entropy, amplified_mse
from shapeloss.losses.augmented import augmented_target_loss
from shapeloss.losses.dice_ce import dice_cross_entropy
from shapeloss.losses.shape_feature import shape_feature_loss

__all__ = [
    "amplified_cross_entropy",
    "amplified_mse",
    "augmented_target_loss",
    "dice_cross_entropy",
    "shape_feature_loss",
]
