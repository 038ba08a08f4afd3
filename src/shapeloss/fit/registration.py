"""Similarity registration of all masks to their own mean (Boussaid et al., section 2.1)."""

import math

import torch
from torch import Tensor
from tqdm.auto import tqdm

from shapeloss.fit.framing import align_all
from shapeloss.fit.training_shapes import TrainingShapes
from shapeloss.geometry.pose import Pose, concatenate_poses, shifted_by
from shapeloss.geometry.sampling import per_sample
from shapeloss.matching.solver import Likelihood, Solver
from shapeloss.matching.space import Shape, ShapeSpace
from shapeloss.shape_model.alignment import SpatialTransformer
from shapeloss.shape_model.frame import Frame

# By then neither the mean nor a pose changes visibly.
_ROUNDS = 4
_NEWTON_STEPS = 6


def register(
    shapes: TrainingShapes, frame: Frame, upright: Pose, progress: bool, *, refine: bool
) -> tuple[Tensor, Tensor, Pose]:
    """Return the reference maps `(C, *G)`, the reference of their union, and every shape's pose.

    The first reference is the organ of the most typical proportions. Each round orients every
    organ against the reference, with `refine` registers it, and takes the mean as the next.
    """
    first = _most_typical(shapes)
    rows = slice(first, first + 1)
    sdm, spacing = shapes.sdm[rows], shapes.spacing[rows]
    parts = frame.align(sdm, spacing, upright.select(rows), frame.grid)[0]
    reference, poses = parts.amin(0), upright
    for _ in tqdm(range(_ROUNDS), "Registering", leave=False, disable=not progress):
        transformer = SpatialTransformer(frame, reference, parts=parts)
        batches = []
        for _, sdm, spacing, moments in shapes.batches():
            pose = transformer(sdm, spacing, moments=moments).pose
            if refine:
                pose = register_to(reference, frame, sdm.amin(1, keepdim=True), spacing, pose)
            batches.append(pose)
        poses = _anchor(concatenate_poses(batches), upright)
        aligned = align_all(shapes, poses, frame.grid, frame.truncation)
        parts, reference = aligned.mean(0), aligned.amin(1).mean(0)
    return parts, reference, poses


def register_to(reference: Tensor, frame: Frame, sdm: Tensor, spacing: Tensor, pose: Pose) -> Pose:
    """The pose that minimises the squared difference between the aligned maps and `reference`."""
    mean = reference[None].cpu().to(sdm.dtype)
    space = ShapeSpace(frame, mean, mean[None][:0], coarse=True, scales=(0, math.inf))
    curvature = space.jacobian @ space.jacobian.mT
    # Without damping, a ball could rotate by any amount.
    solver = Solver(space, 1e-3 * curvature.trace() * torch.eye(len(curvature)), curvature)
    solver.move_to(sdm)

    def squared_error(shape: Shape) -> Likelihood:
        aligned = frame.align(sdm, spacing, shape.pose, space.grid).flatten(1)
        return lambda maps: (maps - aligned, torch.ones_like(maps))

    start = Shape(pose, sdm.new_zeros(len(sdm), 0))
    return solver(squared_error, start, alignments=_NEWTON_STEPS).pose


def _most_typical(shapes: TrainingShapes) -> int:
    moments = shapes.moments
    lengths = torch.linalg.eigvalsh(moments.covariance.cpu()).sqrt()  # MPS has none
    proportions = lengths / per_sample(moments.radius.cpu(), lengths)
    return int((proportions - proportions.median(0).values).norm(dim=1).argmin())


def _anchor(poses: Pose, upright: Pose) -> Pose:
    """Keep the mean's centroid and size from drifting away from those that moments give."""
    offsets = poses.inverse().compose(upright)
    drift = shifted_by(offsets.translation.mean(0)[None])
    return poses.compose(drift._replace(scale=offsets.scale.log().mean()[None].exp()))
