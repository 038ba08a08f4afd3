"""The losses as functions, with no state."""

from shapeloss.losses.amplified import amplified_cross_entropy, amplified_mse
from shapeloss.losses.augmented import augmented_target_loss, probability_cross_entropy
from shapeloss.losses.boundary import boundary_errors
from shapeloss.losses.dice_ce import dice_cross_entropy
from shapeloss.losses.hausdorff import hausdorff_errors
from shapeloss.losses.moment_pose import moment_pose_difference
from shapeloss.losses.sdm_regression import sdm_regression
from shapeloss.losses.shape_feature import shape_feature_loss
from shapeloss.losses.surface_cross_entropy import surface_cross_entropy

__all__ = [
    "amplified_cross_entropy",
    "amplified_mse",
    "augmented_target_loss",
    "boundary_errors",
    "dice_cross_entropy",
    "hausdorff_errors",
    "moment_pose_difference",
    "probability_cross_entropy",
    "sdm_regression",
    "shape_feature_loss",
    "surface_cross_entropy",
]
