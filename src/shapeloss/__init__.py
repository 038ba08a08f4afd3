"""Segmentation losses that know about anatomy."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from shapeloss import functional
from shapeloss.api import ShapeModel
from shapeloss.distance import signed_distance, soft_signed_distance
from shapeloss.fit.label_maps import LabelMap
from shapeloss.fit.pipeline import fit_shape_model
from shapeloss.geometry.pose import Pose
from shapeloss.geometry.weight_maps import band_weight_map, error_weight_map, region_weight_map
from shapeloss.inputs.drawn import (
    labels_from_extreme_points,
    labels_from_scribbles,
    labels_from_slices,
)
from shapeloss.losses._batch import Batch, TwoHeadedOutput
from shapeloss.losses._term import Measured, SegmentationLoss
from shapeloss.losses.amplified import AmplifiedCrossEntropyLoss, AmplifiedMSELoss
from shapeloss.losses.augmented import AugmentedTargetLoss
from shapeloss.losses.boundary import BoundaryLoss
from shapeloss.losses.composite import CompositeLoss
from shapeloss.losses.dice_ce import DiceCrossEntropyLoss
from shapeloss.losses.hausdorff import HausdorffLoss
from shapeloss.losses.moment_pose import MomentPoseLoss
from shapeloss.losses.partial import PartialLabelLoss
from shapeloss.losses.prior import ShapePriorLoss
from shapeloss.losses.sdm_regression import SDMRegressionLoss
from shapeloss.losses.shape import ShapeLoss
from shapeloss.losses.shape_feature import ShapeFeatureLoss
from shapeloss.losses.surface_cross_entropy import SurfaceCrossEntropyLoss
from shapeloss.losses.uncertainty import UncertaintyWeighting
from shapeloss.nn.deep_supervision import DeepSupervision
from shapeloss.nn.distance_head import WithDistanceHead
from shapeloss.shape_model.fitted import ShapeCode
from shapeloss.shape_model.pose_network import PoseNetwork
from shapeloss.shape_model.summary import FitSummary
from shapeloss.tasks.refine.report import RefineReport
from shapeloss.tasks.score import ScoreReport

__version__ = "0.1.0"
__all__ = [
    "AmplifiedCrossEntropyLoss",
    "AmplifiedMSELoss",
    "AugmentedTargetLoss",
    "Batch",
    "BoundaryLoss",
    "CompositeLoss",
    "DeepSupervision",
    "DiceCrossEntropyLoss",
    "FitSummary",
    "HausdorffLoss",
    "LabelMap",
    "Measured",
    "MomentPoseLoss",
    "PartialLabelLoss",
    "Pose",
    "PoseNetwork",
    "RefineReport",
    "SDMRegressionLoss",
    "ScoreReport",
    "SegmentationLoss",
    "ShapeCode",
    "ShapeFeatureLoss",
    "ShapeLoss",
    "ShapeModel",
    "ShapePriorLoss",
    "SurfaceCrossEntropyLoss",
    "TwoHeadedOutput",
    "UncertaintyWeighting",
    "WithDistanceHead",
    "band_weight_map",
    "error_weight_map",
    "fit_shape_model",
    "functional",
    "labels_from_extreme_points",
    "labels_from_scribbles",
    "labels_from_slices",
    "region_weight_map",
    "signed_distance",
    "soft_signed_distance",
]


if TYPE_CHECKING:  # a type checker would take any misspelt name for one that __getattr__ finds
    from shapeloss import integrations as integrations
    from shapeloss import io as io
    from shapeloss import metrics as metrics
    from shapeloss import plot as plot
    from shapeloss import synthetic as synthetic
else:

    def __getattr__(name: str) -> ModuleType:
        """Import the edges on first use, so that training pays for none of them."""
        if name in ("integrations", "io", "metrics", "plot", "synthetic"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
