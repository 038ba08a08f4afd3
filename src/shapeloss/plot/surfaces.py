"""A 3D shape model's modes, as lit surfaces."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgb
from mpl_toolkits.mplot3d.art3d import Poly3DCollection
from scipy import ndimage
from skimage.measure import marching_cubes

from shapeloss.api import ShapeModel
from shapeloss.plot.modes import in_sigmas, shape_along, structure_colours
from shapeloss.plot.style import BLUE, ORANGE, several_axes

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
    Several structures get a colour each instead.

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
    panels = several_axes(axes, 3, (2.6, 3.2), projection="3d")
    if any(ax.name != "3d" for ax in panels):
        raise ValueError("Surfaces need axes made with projection='3d'.")
    for ax, amount in zip(panels, (-deviations, 0, deviations), strict=True):
        _draw_surfaces(ax, model, mode, amount)
        ax.set_title(in_sigmas(amount), fontsize="medium")
    return panels


def _draw_surfaces(ax: Any, model: ShapeModel, mode: int, deviations: float) -> None:
    """One shape along a mode. All triangles are one collection, so that they hide each other."""
    maps = list(map(_upright, shape_along(model, mode, deviations)))
    triangles, colours = [], []
    for sdm, colour in zip(maps, structure_colours(model), strict=True):
        if not sdm.min() < 0 < sdm.max():
            continue
        vertices, faces, *_ = marching_cubes(sdm, 0)
        centres = vertices[faces].mean(1).T
        paint = np.array(to_rgb(colour))
        if len(maps) == 1:
            outside = _sample(_upright(shape_along(model, mode, 0)[0]), centres)
            paint = _COLOURS(0.5 + outside / (2 * _FULL_COLOUR * model.frame.radius))[:, :3]
        triangles.append(vertices[faces])
        colours.append(paint * _lighting(sdm, centres)[:, None])
    if triangles:
        paint = np.concatenate(colours)
        mesh = Poly3DCollection(np.concatenate(triangles), facecolors=paint, edgecolors=paint)
        mesh.set_linewidth(0.3)  # hides the seams between triangles
        ax.add_collection3d(mesh)
    wide, deep, high = maps[0].shape
    ax.set(xlim=(0, wide), ylim=(0, deep), zlim=(0, high))
    ax.set_box_aspect((wide, deep, high), zoom=1.4)
    ax.view_init(elev=12, azim=-72)
    ax.set_axis_off()


def _upright(sdm: np.ndarray) -> np.ndarray:
    """Finer, closed at the grid's border, and turned to face the camera as the contours do."""
    finer = np.pad(ndimage.zoom(sdm, _ZOOM, mode="nearest"), 1, constant_values=sdm.max())
    return finer.transpose(1, 2, 0)[..., ::-1]


def _lighting(sdm: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The map's gradient is a smoother normal than the triangles' own."""
    gradient = np.gradient(ndimage.gaussian_filter(sdm, 1))
    normals = np.stack([_sample(part, points) for part in gradient], 1)
    facing = normals @ _LIGHT / np.linalg.norm(normals, axis=1).clip(1e-12)
    return 0.66 + 0.34 * facing.clip(-0.5, 1)


def _sample(field: np.ndarray, points: np.ndarray) -> np.ndarray:
    return ndimage.map_coordinates(field, points, order=1)
