import sys
from pathlib import Path

import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from phantoms import fit_kidneys, kidney

import shapeloss as sl

FIT = ("fit", "masks", "-o", "kidney.safetensors", "--pose", "moments")


@pytest.fixture(autouse=True)
def _kidneys(save_mask):
    for seed in range(8):
        labels = np.uint8(kidney(2, seed).mask)
        labels[:2, :2] = 2 * (seed == 0)
        save_mask(f"rein é {seed}", labels)


def test_it_gives_the_library_s_model_and_lists_what_it_left_out(shapeloss, save_mask, device):
    save_mask("blank", np.zeros((9, 9)))
    save_mask("half", kidney(2, 0).mask[30:])
    out = shapeloss(*FIT, "--labels", 1, "--spacing", "2x2.5", "--modes", 3, "--device", device)
    assert "Left out blank.npy: empty" in out
    assert "Left out half.npy: cut" in out
    model = sl.ShapeModel.load("kidney.safetensors")
    assert model.summary.names == tuple(f"rein é {seed}.npy" for seed in range(8))
    assert model.summary.spacing == (2, 2.5)
    expected = fit_kidneys(2, 8, modes=3, pose="moments", device=device)
    torch.testing.assert_close(model.basis.modes, expected.basis.modes, atol=1e-4, rtol=0)


def test_a_speck_is_left_out_and_listed(shapeloss, save_mask):
    save_mask("speck", np.pad(np.ones((2, 4)), 20))
    assert "Left out speck.npy: a speck" in shapeloss(*FIT, "--labels", 1)


def test_a_model_of_files_remembers_its_structures_and_doubts_an_array_s_axes(egg_model, egg):
    model = sl.ShapeModel.load(egg_model)
    assert (model.structures, model.summary.axes) == (((2,), (5,)), "RAS")
    with pytest.raises(ValueError, match="order of your array's axes"):
        model.score(torch.tensor(egg(0).T.copy()))


def test_slices_of_volumes_in_one_folder_per_case(shapeloss, egg):
    expected = []
    for seed in range(2):
        sl.io.write_mask(f"cases/{seed}/seg.nii", egg(seed).T, spacing=(9, 2, 2))
        sl.io.write_mask(f"cases/{seed}/scan.nii", 0 * egg(seed))
        expected += [f"{seed}/seg.nii, slice {i}" for i in range(22) if 5 in egg(seed)[..., i]]
    command = ("fit", "cases", *FIT[2:], "--structures", "2+5,5", "--slices", "--modes", 2)
    assert "--pattern '*seg*'" in shapeloss(*command, fails=True)
    shapeloss(*command, "--pattern", "seg*")
    model = sl.ShapeModel.load("kidney.safetensors")
    assert (list(model.summary.names), model.summary.spacing) == (expected, (2, 2))

    speckled = egg(0).T.copy()
    speckled[10, 1, 1] = 2
    sl.io.write_mask("speckled.nii", speckled, spacing=(9, 2, 2))
    assert "slice 10: " in shapeloss("refine", "kidney.safetensors", "speckled.nii", "-o", "a.nii")
    assert np.array_equal(sl.io.read_mask("a.nii")[0], egg(0).T)
    assert f" {np.count_nonzero(egg(0)) * 36} " in shapeloss("score", "kidney.safetensors", "a.nii")


@pytest.mark.parametrize(("name", "axis"), [("a.tif", 0), ("a.nii", 2)])
def test_cubes_are_sliced_into_pages_or_axial_slices(shapeloss, egg, name, axis):
    sl.io.write_mask(name, egg(0), spacing=(2, 2.001, 2))
    shapeloss("fit", name, *FIT[2:], "--labels", 5, "--slices", "--modes", 2)
    summary = sl.ShapeModel.load("kidney.safetensors").summary
    filled = np.flatnonzero((np.moveaxis(egg(0), axis, 0) == 5).any((1, 2)))
    assert {*summary.names, *summary.left_out} == {f"{name}, slice {index}" for index in filled}


def test_variance_chooses_the_modes(shapeloss):
    assert "lengths are in voxels" in shapeloss(*FIT, "--variance", 0.7)
    model = sl.ShapeModel.load("kidney.safetensors")
    held = np.cumsum([0, *model.summary.variance_ratios])
    assert held[model.num_modes - 1] < 0.7 <= held[model.num_modes]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--modes", 8], "at most 7 modes, too few for --modes 8."),
        (["--modes", 2, "--variance", 0.9], "not both"),
        (["--variance", 95], "--variance"),
        (["--labels", 4], "Their labels: 1, 2"),
        (["--labels", 2], "holds 1; 7 empty"),
        (["--labels", "kidney"], "whole numbers"),
        (["--labels", 1, "--structures", "1,2"], "only one of"),
        (["--structures", "1;2"], "such as 1,2,3"),
        (["--slices"], "2D already"),
        (["--segment", "kidney"], "no segment 'kidney'"),
        (["--spacing", "1,5"], "0.5x0.5x2"),
        (["--spacing", "1x1x1"], "2 numbers"),
        (["--device", "abacus"], "--device abacus is not available"),
        (["--mods", 3], "--mods"),
        (["-o", "masks"], "is a folder"),
        (["-o", "masks/rein é 1.npy"], "one of the inputs"),
        (["-o", "train.py"], "must end in .safetensors"),
        (["-o", "kidney.safetensors/a.safetensors"], "not a writable folder"),
    ],
)
def test_a_failure_is_one_line_and_loses_nothing(shapeloss, options, cause):
    Path("kidney.safetensors").write_text("an earlier model")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert cause in shapeloss(*FIT, *options, fails=True)
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".png", ".tif"])
@pytest.mark.parametrize("kept", [0.05, 0.8])
def test_a_truncated_file_is_named_and_costs_no_other(shapeloss, suffix, kept):
    path = Path(f"masks/broken{suffix}")
    sitk.WriteImage(sitk.GetImageFromArray(np.uint8(kidney(2, 0).mask)), path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    assert f"{path.name}: it is truncated" in shapeloss(*FIT, "--spacing", 1)


def test_an_interrupted_save_keeps_the_earlier_model(shapeloss, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    Path("kidney.safetensors").write_text("an earlier model")
    monkeypatch.setattr("os.fsync", interrupt)
    assert "Interrupted" in shapeloss(*FIT, fails=True)
    assert Path("kidney.safetensors").read_text() == "an earlier model"
    assert sorted(path.name for path in Path().iterdir()) == ["kidney.safetensors", "masks"]


def test_an_option_is_spelled_as_the_command_takes_it_and_a_name_as_it_is(shapeloss):
    for seed in range(2):
        sl.io.write_mask(f"cut/{seed}.npy", kidney(2, seed).mask[30:])
    assert "pass --keep-cut." in shapeloss("fit", "cut", *FIT[2:], fails=True)
    assert "labels=1: No such" in shapeloss("fit", "labels=1", *FIT[2:], fails=True)


def test_a_missing_folder_is_named(shapeloss):
    assert "absent: No such file" in shapeloss("fit", "absent", *FIT[2:], fails=True)


def test_a_missing_extra_is_named(shapeloss, monkeypatch):
    monkeypatch.setitem(sys.modules, "typer", None)
    monkeypatch.delitem(sys.modules, "shapeloss.cli.app", raising=False)
    assert 'pip install ".[cli]"' in shapeloss("--help", fails=True)


def save_segments(path, labels, **numbers):
    """An egg as a Slicer file, with these numbers for its wall, its core and other segments."""
    header = {}
    for index, (name, label) in enumerate(numbers.items()):
        fields = {"Name": name, "Layer": "0", "LabelValue": str(label)}
        header |= {f"Segment{index}_{key}": value for key, value in fields.items()}
    Path(path).parent.mkdir(exist_ok=True)
    nrrd.write(path, np.uint8([0, 0, numbers["wall"], 0, 0, numbers["core"]])[labels], header)


def test_segments_that_were_drawn_in_another_order_do_not_mix(shapeloss, egg):
    for seed in range(4):
        wall, core = (2, 1) if seed == 2 else (1, 2)
        save_segments(f"drawn/{seed}.seg.nrrd", egg(seed), wall=wall, core=core)
    command = ("fit", "drawn", "-o", "egg.safetensors", "--pose", "none")
    for choice in (("--structures", "1,2"), ("--labels", "2"), ("--labels", "1", "--slices")):
        error = shapeloss(*command, *choice, fails=True)
        assert "0.seg.nrrd and 2.seg.nrrd give the segment 'wall' the labels 1 and 2" in error
        assert "--segment wall" in error
    assert len(list(sl.io.MaskFolder("drawn", progress=False))) == 4  # as one organ, they agree
    assert "segment 'core' of 4 files" in shapeloss(*command, "--segment", "core")


def test_a_model_remembers_how_its_segments_were_numbered(shapeloss, egg):
    for seed in range(4):
        save_segments(f"drawn/{seed}.seg.nrrd", egg(seed), wall=1, core=2, fat=3)
    save_segments("swapped.seg.nrrd", egg(9), wall=2, core=1)
    save_segments("others.seg.nrrd", egg(9), wall=3, core=2, fat=1)
    fit = ("fit", "drawn", "-o", "egg.safetensors", "--pose", "none")
    swapped, output = ("egg.safetensors", "swapped.seg.nrrd"), ("-o", "out", "--overwrite")

    shapeloss(*fit, "--labels", 2)
    for command, *rest in (("score",), ("refine", *output), ("complete", *output)):
        error = shapeloss(command, *swapped, *rest, fails=True)
        assert "swapped.seg.nrrd: it gives the segment 'wall' the label 2" in error
    for choice in (("--labels", 1), ("--segment", "core")):
        assert "1 organ; unchanged" in shapeloss("refine", *swapped, *output, *choice)
        shapeloss("score", *swapped, *choice)
        shapeloss("complete", *swapped, *output, *choice, "--axis", 2)
    shapeloss("score", "egg.safetensors", "others.seg.nrrd")  # the core kept its number

    shapeloss(*fit, "--labels", "1,2")
    shapeloss("score", *swapped)  # as one organ, they agree
