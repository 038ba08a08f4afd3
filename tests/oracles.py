"""Each term's formula in NumPy and SciPy, for one structure of one sample.

`p` is its probability, `y` its mask, and `valid` the voxels that are not ignored.
"""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation


def sdm(mask, spacing, valid=True):
    """The nearest point of a surface is a node of a grid twice as fine. Without one, the border."""
    if not (mask & valid).any() or not (~mask & valid).any():
        padded = sdm(np.pad(np.ones_like(mask), 1), spacing)[(slice(1, -1),) * mask.ndim]
        return padded if mask.any() else -padded
    nodes = np.zeros([2 * size + 1 for size in mask.shape], bool)
    centres, sides = (slice(1, None, 2),) * mask.ndim, []
    for side in (mask & valid, ~mask & valid):
        nodes[centres] = side
        solid = ndimage.maximum_filter(nodes, size=3)
        sides.append(ndimage.distance_transform_edt(~solid, np.divide(spacing, 2))[centres])
    return np.where(mask, -sides[1], sides[0])


def truncated(mask, spacing, reach, valid=True):
    if not (mask & valid).any() or not (~mask & valid).any():
        return np.where(mask, -reach, reach)
    return sdm(mask, spacing, valid).clip(-reach, reach)


def boundary(p, y, valid, spacing):
    return (np.abs(p - y) * np.abs(sdm(y, spacing, valid)))[valid].mean()


def hausdorff(p, y, valid, spacing, alpha):
    weights = sum(np.abs(sdm(mask, spacing, valid)) ** alpha for mask in ((p > 0.5) & valid, y))
    return ((p - y) ** 2 * weights)[valid].mean()


def surface_cross_entropy(ps, ys, valid, spacing, reach):
    """The sum over classes `(K, *S)` that exclude each other, and over the background."""
    total = 0
    for index, (p, y) in enumerate(zip([1 - ps.sum(0), *ps], [~ys.any(0), *ys], strict=True)):
        weights = 1 - 0.9 * np.abs(truncated(y, spacing, reach, valid)) / reach
        total -= (1.3 if index else 1) * (weights * np.log(p))[y & valid].sum()
    return total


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
