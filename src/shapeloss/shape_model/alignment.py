"""The spatial transformer (STN): from a signed distance map to its pose."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from shapeloss.geometry.moments import Moments, ball_radius, measure_moments
from shapeloss.geometry.pose import Pose, pose_from_parameters, shifted_by
from shapeloss.shape_model.frame import Frame
from shapeloss.shape_model.orientation import OrientationSearch
from shapeloss.shape_model.pose_network import PoseNetwork

# The second pass corrects what the first left, which a third hardly improves on.
NETWORK_PASSES = 2


class Placement(NamedTuple):
    """A pose, and how it was found.

    Attributes:
        pose: The result.
        moments: The moments that it started from.
        overlap: The share `(B,)` of the reference that the organ covered before the network's
            correction. It is low for an organ in pieces, or for two.
    """

    pose: Pose
    moments: Moments
    overlap: Tensor


def occupancy(sdm: Tensor, step: Tensor | float) -> Tensor:
    """The soft mask `(B, 1, *S)` of all structures together, whose edge is about `step` wide."""
    masks = torch.sigmoid(sdm * (-4 / step))
    # Where two structures meet, each holds half of a voxel.
    return masks if sdm.shape[1] == 1 else masks.sum(1, keepdim=True).clamp(max=1)


class SpatialTransformer(nn.Module):
    """Finds a pose from moments, which a frozen `PoseNetwork`, if there is one, then corrects.

    Args:
        frame: The model's frame.
        reference: The map `frame.shape` that all others are registered to. With several
            structures, it is that of their union: the minimum of their maps.
        parts: The reference of each structure, `(C, *frame.shape)`; dropped if `C` is 1.
        network: The localisation network.
        origin: For data that is aligned already, the frame's fixed place `(D,)` in every image.
    """

    reference: Tensor
    parts: Tensor | None
    origin: Tensor | None

    def __init__(
        self,
        frame: Frame,
        reference: Tensor,
        *,
        parts: Tensor | None = None,
        network: PoseNetwork | None = None,
        origin: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.frame = frame
        self.network = network
        parts = None if parts is None or len(parts) == 1 else parts
        self.search = OrientationSearch(frame, reference, parts) if origin is None else None
        self.register_buffer("reference", reference)
        self.register_buffer("parts", parts)
        self.register_buffer("origin", origin)

    @property
    def method(self) -> str:
        """`"stn"`, `"moments"` or `"none"`."""
        if self.origin is not None:
            return "none"
        return "moments" if self.network is None else "stn"

    def forward(self, sdm: Tensor, spacing: Tensor, *, moments: Moments | None = None) -> Placement:
        """Place the maps of organs, each in the flip or mirror image that fits best.

        Args:
            sdm: The union's map `(B, 1, *S)`, or one for each structure. The pose is that of the
                union either way, but structures tell a heart from its flip where the union cannot.
            spacing: `(B, D)`.
            moments: Their moments, if known.
        """
        if moments is None:
            moments = measure_moments(occupancy(sdm, self.frame.step), spacing)
        if self.search is None:
            assert self.origin is not None
            pose = shifted_by(torch.zeros_like(moments.centroid) + self.origin.to(sdm.dtype))
            return Placement(pose, moments, torch.ones_like(pose.scale))
        rotation, overlap = self.search(sdm, spacing, moments)
        pose = Pose(rotation, moments.centroid, ball_radius(moments) / self.frame.radius)
        if self.network is not None:
            union = sdm if sdm.shape[1] == 1 else sdm.amin(1, keepdim=True)
            for _ in range(NETWORK_PASSES):
                pose = pose.compose(self.correction(union, spacing, pose))
        return Placement(pose, moments, overlap)

    def correction(self, sdm: Tensor, spacing: Tensor | float, pose: Pose) -> Pose:
        """What the network would compose `pose` with, to bring `sdm` onto the reference."""
        assert self.network is not None
        frame = self.frame
        view = frame.align(sdm, spacing, pose, frame.coarse_grid) / frame.truncation
        reference = frame.coarsen(self.reference).to(view.dtype) / frame.truncation
        return pose_from_parameters(self.network(view, reference), frame.radius)
