from dataclasses import replace

import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from phantoms import kidney
from scipy.ndimage import find_objects

from shapeloss import ShapeModel
from shapeloss.io import read_mask, write_mask


def dice(first, second):
    return 2 * np.sum(first & second) / (first.sum() + second.sum())


def central_slice(labels):
    return labels * (np.arange(labels.shape[2]) == labels.shape[2] // 2)


def test_one_slice_gives_the_same_anatomy_however_the_file_is_stored(shapeloss, egg_model, egg):
    truth = egg(50)
    drawn = central_slice(truth)
    drawn[:4, :4, 11] = 9  # another organ
    write_mask("sparse/a.nii.gz", drawn, spacing=(2, 2, 3))
    sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage("sparse/a.nii.gz"), "IPL"), "sparse/b.nrrd")
    write_mask("sparse/blank.nii", 0 * drawn, spacing=(2, 2, 3))
    np.save("sparse/c.npy", drawn.T[:, ::-1, ::-1])
    command = ("complete", egg_model, "sparse", "--spacing", "3x2x2")
    out = shapeloss(*command, "-o", "whole", skips=2)
    assert "a.nii.gz: from slices" in out
    assert "lacks them: the labels [9]" in out
    assert "blank.nii: it holds the labels [], and none" in out
    assert "c.npy: it does not say how it lies" in out

    whole = read_mask("whole/a.nii.gz")[0]
    assert np.array_equal(whole[..., 11], drawn[..., 11])
    assert min(dice(whole == label, truth == label) for label in (2, 5)) > 0.8
    assert np.array_equal(read_mask("whole/b.nrrd")[0], whole)
    assert sitk.ReadImage("whole/b.nrrd").IsSameImageGeometryAs(sitk.ReadImage("sparse/b.nrrd"))
    shapeloss(*command, "-o", "told", "--pattern", "c*", "--axes", "SPL")
    assert dice(np.load("told/c.npy")[:, ::-1, ::-1].T == 5, whole == 5) > 0.9


def test_dots_of_a_flat_brush_are_no_slices_and_keep_their_labels(shapeloss, egg_model, egg):
    drawn = np.zeros_like(egg(0))
    drawn[6:9, 11:14, 11], drawn[16:19, 12:15, 11] = 7, 8
    write_mask("a.nii", drawn, spacing=(2, 2, 3))
    assert "from dots" in shapeloss(
        "complete", egg_model, "a.nii", "-o", "b.nii", "--labels", "7,8"
    )
    whole = read_mask("b.nii")[0]
    assert min(dice(whole == 7, egg(50) == 2), dice(whole == 8, egg(50) == 5)) > 0.6


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_filled_slice_of_a_thick_scan_stays_as_drawn(shapeloss, egg_model, egg, axis):
    truth = egg(50).repeat(4, 0).repeat(4, 1)[..., 1::3]
    drawn, plane = np.zeros_like(truth), (slice(None),) * axis + (truth.shape[axis] // 2,)
    drawn[plane] = truth[plane]
    write_mask("a.nii", drawn, spacing=(0.5, 0.5, 9))
    assert "from slices" in shapeloss("complete", egg_model, "a.nii", "-o", "b.nii")
    assert np.array_equal(read_mask("b.nii")[0][plane], truth[plane])


def test_a_model_of_slices_keeps_filled_ones_and_completes_scribbles(shapeloss, egg):
    for seed in range(4):
        write_mask(f"masks/{seed}.nii", egg(seed)[..., 8:14] > 0, spacing=(2, 2, 3))
    shapeloss("fit", "masks", "-o", "m.safetensors", "--pose", "moments", "--slices")
    truth = np.uint8(egg(50) > 0)
    x, y, z = np.indices(truth.shape)
    ways = {"adjacent": z // 2 == 5, "across": x == 15, "line": (y == 12) & (z == 11)}
    for name, known in ways.items():
        write_mask(f"drawn/{name}.nii", truth * known, spacing=(2, 2, 3))
    assert "2 slices labelled in full" in shapeloss(
        "complete", "m.safetensors", "drawn", "-o", "out"
    )
    found = {name: read_mask(f"out/{name}.nii")[0] for name in ways}
    assert np.array_equal(found["adjacent"], truth * ways["adjacent"])
    assert np.array_equal(found["across"][15], truth[15])
    assert dice(found["line"][..., 11] > 0, truth[..., 11] > 0) > 0.8


def test_a_tilted_slice_is_refused_with_advice_that_works(shapeloss, egg_model, egg):
    truth, (x, _, z) = egg(50), np.indices(egg(50).shape)
    plane = z == np.round(11 + (x - 15) / 6)  # 14 degrees
    write_mask("a.nii", truth * plane, spacing=(2, 2, 3))
    for options in ([], ["--axis", 2]):
        error = shapeloss("complete", egg_model, "a.nii", "-o", "out", *options, fails=True)
        assert "--background" in error
    write_mask("b.nii", np.where(truth > 0, truth, 9) * plane, spacing=(2, 2, 3))
    shapeloss("complete", egg_model, "b.nii", "-o", "out", "--background", 9)
    assert dice(read_mask("out/b.nii")[0] > 0, truth > 0) > 0.85


def test_the_labels_of_a_model_follow_the_rule_of_the_other_commands(shapeloss, model_2d):
    summary = replace(model_2d.summary, labels=(255,))
    ShapeModel(model_2d.transformer, model_2d.basis, summary).save("m.safetensors")
    drawn = np.zeros(kidney(2, 200).mask.shape, np.uint8)
    drawn[[22, 44], 28] = 1
    np.save("a", drawn)
    shapeloss("complete", "m.safetensors", "a.npy", "-o", "out")
    drawn[0, 0] = 7
    np.save("b", drawn)
    command = ("complete", "m.safetensors", "b.npy", "-o", "out")
    assert "--labels 1" in shapeloss(*command, fails=True)
    shapeloss(*command, "--labels", 1)
    assert dice(np.load("out/b.npy") == 1, np.load("out/a.npy") == 1) > 0.95


def test_three_ways_to_store_scribbles_agree(shapeloss, model_2d):
    model_2d.save("model.safetensors")
    truth = kidney(2, 200).mask
    known = np.random.default_rng(0).random(truth.shape) < 0.03
    ways = {
        "a": (np.where(known, 2 - truth, 0), ["--background", 2]),
        "b": (np.where(known, truth, 4), ["--unlabelled", 4]),
        "c": (np.where(known, truth, -100), []),
    }
    for name, (drawn, options) in ways.items():
        np.save(name, drawn)
        shapeloss("complete", "model.safetensors", f"{name}.npy", "-o", "out", *options)
        assert np.array_equal(np.load(f"out/{name}.npy"), np.load("out/a.npy"))
    assert dice(np.load("out/a.npy") == 1, truth) > 0.85
    forgotten = ("complete", "model.safetensors", "b.npy", "-o", "new")
    assert "--unlabelled 4" in shapeloss(*forgotten, fails=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "Give the axis"),
        (["--labels", 1], "need 2"),
        (["--background", 5], "label of the model"),
        (["--drawn", "slices", "--background", 9], "one at most"),
    ],
)
def test_what_is_unclear_is_asked(shapeloss, egg_model, egg, options, cause):
    write_mask("a.nii", egg(50) * np.isin(np.arange(22), [10, 11]), spacing=(2, 2, 3))
    assert cause in shapeloss("complete", egg_model, "a.nii", "-o", "out", *options, fails=True)


def test_the_size_of_a_label_makes_no_difference(shapeloss, egg_model, egg):
    fitted, table = ShapeModel.load(egg_model), np.array([0, 0, 500, 0, 0, 205])
    summary = replace(fitted.summary, structures=((500,), (205,)), labels=(205, 500))
    ShapeModel(fitted.transformer, fitted.basis, summary).save("large.safetensors")
    write_mask("small.nii", central_slice(egg(50)), spacing=(2, 2, 3))
    write_mask("large.nii", table[central_slice(egg(50))], spacing=(2, 2, 3))
    shapeloss("complete", egg_model, "small.nii", "-o", "out")
    shapeloss("complete", "large.safetensors", "large.nii", "-o", "out")
    assert np.array_equal(read_mask("out/large.nii")[0], table[read_mask("out/small.nii")[0]])


def test_a_cropped_slicer_file_grows_and_stays_in_place(shapeloss, egg):
    for seed in range(4):
        write_mask(f"masks/{seed}.nii", egg(seed), spacing=(2, 2, 3))
    shapeloss("fit", "masks", "-o", "egg.safetensors", "--pose", "moments")
    truth = np.uint8(egg(50) > 0)
    write_mask("truth.nii", truth, spacing=(2, 2, 3))
    drawn = central_slice(truth)
    box = find_objects(drawn)[0]
    corner, offset = (
        np.array([part.start for part in box]),
        "Segmentation_ReferenceImageExtentOffset",
    )
    header = {"space": "RAS", "space directions": np.diag([2, 2, 3]), "Segment0_Name": "egg"}
    header |= {"space origin": corner * (2, 2, 3), offset: " ".join(map(str, corner))}
    nrrd.write("cropped.seg.nrrd", drawn[box], header)
    shapeloss("complete", "egg.safetensors", "cropped.seg.nrrd", "-o", "out", "--segment", "egg")

    whole, scan = sitk.ReadImage("out/cropped.seg.nrrd"), sitk.ReadImage("truth.nii")
    found = sitk.GetArrayFromImage(
        sitk.Resample(whole, scan, interpolator=sitk.sitkNearestNeighbor)
    ).T
    assert np.array_equal(central_slice(found), drawn)
    assert dice(found == 1, truth == 1) > 0.8
    start = scan.TransformPhysicalPointToIndex(whole.GetOrigin())
    assert whole.GetMetaData(offset).split() == list(map(str, start))


def test_a_model_that_lacks_its_axes_must_be_told_them(shapeloss, egg_model, egg):
    fitted = ShapeModel.load(egg_model)
    ShapeModel(fitted.transformer, fitted.basis, replace(fitted.summary, axes=None)).save(
        "m.safetensors"
    )
    write_mask("a.nii", central_slice(egg(50)), spacing=(2, 2, 3))
    command = ("complete", "m.safetensors", "a.nii", "-o", "told.nii")
    assert "--model-axes" in shapeloss(*command, fails=True)
    assert "must be" in shapeloss(*command, "--model-axes", "XYZ", fails=True)
    shapeloss(*command, "--model-axes", "RAS")
    shapeloss("complete", egg_model, "a.nii", "-o", "known.nii")
    assert np.array_equal(read_mask("told.nii")[0], read_mask("known.nii")[0])
