"""A 3D shape model's modes, as lit surfaces."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from mpl_toolkits.mplot3d.art3d import Poly3DCollection
from scipy import ndimage
from skimage.measure import marching_cubes

from shapeloss.plot.modes import in_sigmas, shape_along
from shapeloss.plot.style import BLUE, ORANGE, several_axes
from shapeloss.shape_model.model import ShapeModel

_COLOURS = LinearSegmentedColormap.from_list("displacement", [BLUE, "#f1eee9", ORANGE])
# Displacements of this share of the organ's radius get the full colour.
_FULL_COLOUR = 0.2
_LIGHT = np.array([-0.4, -0.75, 0.53])
_ZOOM = 2


def mode_surfaces(
    model: ShapeModel, mode: int = 0, *, deviations: float = 2.0, axes: Iterable[Axes] | None = None
) -> list[Axes]:
    """A 3D mode as three surfaces: below the mean, at it, and above (Boussaid et al., fig. 2).

    A surface is orange where it lies outside the mean shape, and blue where it lies inside.

    Args:
        model: A 3D model.
        mode: Counted from 0.
        deviations: How many standard deviations to go each way.
        axes: Three axes made with `projection="3d"`.

    Examples:
        >>> import shapeloss as sl
        >>> masks = [sl.synthetic.kidney_shape(seed).mask for seed in range(4)]
        >>> model = sl.fit_shape_model(masks, pose="moments", cells=2000)
        >>> [ax.get_title() for ax in mode_surfaces(model)]
        ['−2σ', 'mean', '+2σ']
    """
    if model.frame.dims != 3:
        raise ValueError("Surfaces need a 3D model. Draw a 2D one with mode_contours.")
    mean = _upright(shape_along(model, mode, 0))
    panels = several_axes(axes, 3, (2.6, 3.2), projection="3d")
    if any(ax.name != "3d" for ax in panels):
        raise ValueError("Surfaces need axes made with projection='3d'.")
    for ax, amount in zip(panels, (-deviations, 0, deviations), strict=True):
        sdm = _upright(shape_along(model, mode, amount))
        _draw_surface(ax, sdm, -mean / (_FULL_COLOUR * model.frame.radius))
        ax.set_title(in_sigmas(amount), fontsize="medium")
    return panels


def _upright(sdm: np.ndarray) -> np.ndarray:
    """Finer, closed at the grid's border, and turned to face the camera as the contours do."""
    finer = np.pad(ndimage.zoom(sdm, _ZOOM, mode="nearest"), 1, constant_values=sdm.max())
    return finer.transpose(1, 2, 0)[..., ::-1]


def _draw_surface(ax: Any, sdm: np.ndarray, depth_in_mean: np.ndarray) -> None:
    if sdm.min() < 0 < sdm.max():
        vertices, faces, *_ = marching_cubes(sdm, 0)
        centres = vertices[faces].mean(1).T

        def at_faces(field: np.ndarray) -> np.ndarray:
            return ndimage.map_coordinates(field, centres, order=1)

        # The map's gradient is a smoother normal than the triangles' own.
        normals = np.stack([*map(at_faces, np.gradient(ndimage.gaussian_filter(sdm, 1)))], 1)
        facing = normals @ _LIGHT / np.linalg.norm(normals, axis=1).clip(1e-12)
        colours = _COLOURS(0.5 - at_faces(depth_in_mean) / 2)[:, :3]
        colours *= (0.66 + 0.34 * facing.clip(-0.5, 1))[:, None]
        mesh = Poly3DCollection(vertices[faces], facecolors=colours, edgecolors=colours)
        mesh.set_linewidth(0.3)  # hides the seams between triangles
        ax.add_collection3d(mesh)
    ax.set(xlim=(0, sdm.shape[0]), ylim=(0, sdm.shape[1]), zlim=(0, sdm.shape[2]))
    ax.set_box_aspect(sdm.shape, zoom=1.4)
    ax.view_init(elev=12, azim=-72)
    ax.set_axis_off()
