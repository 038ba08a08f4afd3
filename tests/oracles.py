"""Each term's formula in NumPy and SciPy, for one structure of one sample.

`p` is its probability, `y` its mask, and `valid` the voxels that are not ignored.
"""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation


def sdm(mask, spacing):
    """The nearest point of a surface is a node of a grid twice as fine. Without one, the border."""
    if mask.all() or not mask.any():
        padded = sdm(np.pad(np.ones_like(mask), 1), spacing)[(slice(1, -1),) * mask.ndim]
        return padded if mask.all() else -padded
    nodes = np.zeros([2 * size + 1 for size in mask.shape], bool)
    centres, sides = (slice(1, None, 2),) * mask.ndim, []
    for side in (mask, ~mask):
        nodes[centres] = side
        solid = ndimage.maximum_filter(nodes, size=3)
        sides.append(ndimage.distance_transform_edt(~solid, np.divide(spacing, 2))[centres])
    return sides[0] - sides[1]


def truncated(mask, spacing, reach):
    if mask.all() or not mask.any():
        return np.where(mask, -reach, reach)
    return sdm(mask, spacing).clip(-reach, reach)


def boundary(p, y, valid, spacing):
    return (np.abs(p - y) * np.abs(sdm(y, spacing)))[valid].mean()


def hausdorff(p, y, valid, spacing, alpha):
    weights = np.abs(sdm((p > 0.5) & valid, spacing)) ** alpha + np.abs(sdm(y, spacing)) ** alpha
    return ((p - y) ** 2 * weights)[valid].mean()


def surface_cross_entropy(p, y, valid, spacing, reach):
    """The sum, which the loss divides by a number of voxels."""
    weights = np.where(y, 1.3, 1) * (1 - 0.9 * np.abs(truncated(y, spacing, reach)) / reach)
    return -(weights * np.log(np.where(y, p, 1 - p)))[valid].sum()


def sdm_regression(predicted, y, valid, spacing, reach, unit, band, power):
    highest, lowest = truncated(y, spacing, reach), truncated(y | ~valid, spacing, reach)
    errors = np.maximum(predicted - highest, 0) + np.maximum(lowest - predicted, 0)
    weights = 0.02 + (1 - np.abs(highest) / reach) ** 2 if band else np.ones(y.shape)
    return np.average((errors[valid] / unit) ** power, weights=weights[valid])


def points(shape, spacing):
    return (np.indices(shape).reshape(len(shape), -1).T - (np.array(shape) - 1) / 2) * spacing


def moments(p, spacing):
    """The volume, centroid and covariance of voxels that are boxes."""
    x, weights = points(p.shape, spacing), p.ravel()
    covariance = np.cov(x.T, aweights=weights, bias=True) + np.diag(np.square(spacing)) / 12
    return p.sum() * np.prod(spacing), np.average(x, 0, weights), covariance


def moment_pose(p, y, spacing, radius):
    """The rotation is the damped least-squares fit, by finite differences, of the covariance."""
    (volume, centre, spread), (volume_0, centre_0, spread_0) = (moments(m, spacing) for m in (p, y))
    spread, spread_0, dims = spread / np.trace(spread), spread_0 / np.trace(spread_0), p.ndim
    small = Rotation.from_rotvec(1e-6 * np.eye(3)[2 if dims == 2 else 0 :]).as_matrix()
    effects = [(r @ spread_0 @ r.T - spread_0).ravel() / 1e-6 for r in small[:, :dims, :dims]]
    system = np.vstack([np.transpose(effects), 0.03 * 2**0.5 * np.eye(len(effects))])
    angles = np.linalg.lstsq(system, np.r_[(spread - spread_0).ravel(), [0] * len(effects)])[0]
    return np.r_[(centre - centre_0) / radius, angles, np.log(volume / volume_0) / dims]


def linear_modes(errors, spacing, model, pose):
    """`errors` is `p - y` of each of the model's structures; `pose` maps its frame to the image."""
    (rotation, translation, scale), frame = pose, model.frame
    cells = (points(errors[0].shape, spacing) - translation) @ rotation / (scale * frame.step)
    cells = (cells + (np.array(frame.shape) - 1) / 2).round().clip(0, np.array(frame.shape) - 1)
    modes = model.basis.modes.cpu().numpy().reshape(model.num_modes, len(errors), *frame.shape)
    total = np.einsum(
        "mcv,cv->m", modes[:, :, *cells.astype(int).T], errors.reshape(len(errors), -1)
    )
    cells_per_voxel = np.prod(spacing) / (scale * frame.step) ** len(spacing)
    return -2 * frame.truncation * cells_per_voxel * total / model.basis.deviations.cpu().numpy()
