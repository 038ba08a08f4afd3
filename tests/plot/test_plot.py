import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from matplotlib.colors import to_rgb
from phantoms import SPACING, kidney, turn
from scipy.ndimage import map_coordinates
from scipy.spatial import KDTree

import shapeloss as sl
from shapeloss import plot


def points(ax, label):
    """A drawn line's `(row, column)` pairs."""
    (line,) = [line for line in ax.lines if line.get_label() == label]
    drawn = line.get_xydata()[:, ::-1]
    return drawn[~np.isnan(drawn).any(1)]


def test_a_weight_map_has_its_profile(device):
    weights = sl.band_weight_map(48).to(device)
    _, given = plt.subplots()
    assert plot.weight_map(torch.rand(20, 48, device=device), weights, ax=given) is given
    assert np.allclose(given.child_axes[0].lines[0].get_ydata(), weights.cpu())
    opacity = given.images[1].get_array()[0, :, 3]
    assert opacity[24] > 0.3 > 0.01 > opacity[0]
    with pytest.raises(ValueError, match=r"\(20, 48\) and \(20,\)"):
        plot.weight_map(np.zeros((20, 48)), np.ones(20))


def test_contours_lie_on_the_zero_level_of_equation_1(model):
    ax = plot.mode_contours(model, 1, deviations=1.5)
    basis = model.basis
    for label, amount in [("−1.5σ", -1.5), ("mean", 0), ("+1.5σ", 1.5)]:
        sdm = (basis.mean + amount * basis.deviations[1] * basis.modes[1]).cpu().numpy()
        section = sdm if sdm.ndim == 2 else sdm[..., sdm.shape[2] // 2]
        assert len(points(ax, label)) > 20
        assert np.abs(map_coordinates(section, points(ax, label).T, order=1)).max() < 1e-3
    with pytest.raises(ValueError, match="from 0 to 5"):
        plot.mode_contours(model, 6)


def test_surfaces_are_coloured_only_away_from_the_mean(model_2d, model_3d):
    axes = plot.mode_surfaces(model_3d)
    below, mean, above = (np.ptp(ax.collections[0].get_facecolor()[:, :3], 1).max() for ax in axes)
    assert min(below, above) > 0.15 > mean
    with pytest.raises(ValueError, match="3D model"):
        plot.mode_surfaces(model_2d)
    with pytest.raises(ValueError, match="projection"):
        plot.mode_surfaces(model_3d, axes=plt.subplots(1, 3)[1])


def test_the_variance_curve_ends_at_the_kept_share(model_2d):
    kept = plot.variance_curve(model_2d).lines[1].get_xydata()[-1]
    assert kept == pytest.approx([6, model_2d.summary.variance_ratios[:6].sum()])


def test_the_standard_view_undoes_the_pose(model, dims):
    outlines = []
    for degrees, scale in [(-35, 0.9), (50, 1.1)]:
        mask = kidney(dims, 200, rotation=turn(dims, degrees), scale=scale).mask
        axes = plot.standard_view(model, mask * 1.0, mask, mask)
        assert len(axes) == {2: 1, 3: 3}[dims]
        outlines.append(points(axes[0], "prediction") / 3 * model.frame.step)
    assert KDTree(outlines[0]).query(outlines[1])[0].mean() < SPACING[dims][0] / 2
    with pytest.raises(ValueError, match="empty"):
        plot.standard_view(model, mask, 0 * mask)


def test_a_prediction_is_shown_where_the_organ_is(device):
    truth = torch.zeros(10, 12, 14, dtype=torch.bool, device=device)
    truth[2:5, 3, 4:9] = True
    ax = plot.prediction(truth.float(), truth & False, truth, spacing=(3, 1, 2), axis=1)
    assert points(ax, "truth").min(0).tolist() == [1.5, 3.5]
    assert points(ax, "truth").max(0).tolist() == [4.5, 8.5]
    assert len(points(ax, "prediction")) == 0
    assert ax.get_aspect() == 1.5
    with pytest.raises(ValueError, match="Threshold"):
        plot.prediction(truth, truth * 0.7, truth)


def test_a_history_is_averaged_over_the_steps_that_used_a_term(device):
    history = [
        {"base": torch.tensor(1.0, device=device), "band": 0, "mode_0": 2 * used, "mode_1": 4}
        for used in [0, 1] * 100
    ]
    ax = plot.terms(history)
    assert ax.get_legend_handles_labels()[1] == ["base", "mode"]
    assert set(points(ax, "mode")[:, 0]) == {3}
    with pytest.raises(ValueError, match="empty"):
        plot.term_weights([])


def test_classes_are_shown_apart():
    truth = np.zeros((12, 14), int)
    truth[2:5, 2:6], truth[5:9, 2:6], truth[10, 10] = 1, 2, -100
    ax = plot.prediction(truth * 1.0, np.choose(truth.clip(0), [0, 2, 1]), truth)
    assert ax.get_legend_handles_labels()[1] == ["label 1", "label 2", "prediction", "truth"]
    assert points(ax, "label 2").max(0) == pytest.approx([4.15, 5.15])
    fills = [fill.get_facecolor()[0, :3].tolist() for fill in ax.collections]
    assert fills == [list(to_rgb(line.get_color())) for line in ax.lines[:2]]
    assert fills[0] != fills[1]
    assert ax.collections[1].get_paths()[0].vertices.max(0).tolist() == [5.5, 8.5]


def test_a_hundred_terms_need_few_lines():
    record = {f"{k}+9/{kind}_{n}": k for k in (1, 2, 6) for kind in "ab" for n in range(20)}
    ax = plot.terms([record | {"6+9/a_0": 0, "boundary": -2}] * 3)
    assert [line.get_label() for line in ax.lines] == ["a", "b", "boundary"]
    assert points(ax, "a")[0, 0] == pytest.approx((180 - 6) / 59)
    assert ax.get_ylim()[0] < -2
    ax = plot.terms([{f"term{size}": size for size in range(1, 101)}] * 3)
    assert [line.get_label() for line in ax.lines] == [
        *(f"term{n}" for n in range(92, 101)),
        "other",
    ]
