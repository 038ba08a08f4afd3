import csv
import math
import re
from pathlib import Path

import nrrd
import numpy as np
import pytest
import torch
from phantoms import SPACING, distances, fit_kidneys, kidney, turn
from scipy.ndimage import binary_dilation, binary_erosion

from shapeloss import ShapeModel, fit_shape_model
from shapeloss.cli.text import as_csv, as_table

SCORE = ("score", "model.safetensors", "masks", "--csv", "scores.csv")


def read_scores():
    with Path("scores.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["file"].rsplit(".", 1)[0]: row for row in csv.DictReader(file)}


def test_the_table_recovers_known_poses_and_ranks_failures_first(shapeloss, save_mask, model_2d):
    model_2d.save("model.safetensors")
    still = {"rotation": np.eye(2), "translation": (0, 0), "scale": 1.0, "shape": (150, 120)}
    moved = still | {"rotation": turn(2, 25), "scale": 1.1}
    mask = kidney(2, 200, **still).mask
    save_mask("still", mask)
    save_mask("moved", np.roll(kidney(2, 200, **moved).mask, (30, -20), (0, 1)))
    save_mask("mirrored", mask[::-1])
    save_mask("square", np.pad(np.ones((25, 20)), 9))
    save_mask("speck", np.pad([[1]], 30))
    save_mask("cut", mask[70:])
    save_mask("blank", 0 * mask)
    out = shapeloss(*SCORE)
    rows = read_scores()
    assert [line.split(".npy")[0] for line in out.splitlines()[1:-2]] == list(rows)
    assert next(iter(rows)) == "blank"
    assert set(list(rows)[4:]) == {"still", "moved", "mirrored"}
    notes = {name: rows[name]["note"] for name in ("still", "mirrored", "blank")}
    assert notes == {"still": "", "mirrored": "mirrored", "blank": "empty"}
    assert "cut by the scan's edge" in rows["cut"]["note"]
    assert float(rows["still"]["volume"]) == mask.sum() * 5

    def change(column):
        return float(rows["moved"][column]) - float(rows["still"][column])

    assert change("turn") == pytest.approx(25, abs=2)
    assert [change("shift_0"), change("shift_1")] == pytest.approx([60, -50], abs=2)
    assert change("scale") == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("aligned", [False, True])
def test_cropping_changes_no_result(shapeloss, save_mask, model_3d, aligned, device):
    model = fit_kidneys(3, 6, pose="none", cells=2000) if aligned else model_3d
    model.save("model.safetensors")
    mask = np.pad(kidney(3, 200).mask, [(9, 3), (4, 8), (6, 6)])
    save_mask("scan", mask, SPACING[3])
    shapeloss(*SCORE)
    row, batch = read_scores()["scan"], torch.tensor(mask, device=device)[None, None]
    assert float(row["unusualness"]) == pytest.approx(model.score(batch).item(), rel=0.02)
    shift = model.encode(distances(batch)).pose.translation[0].tolist()
    assert [float(row[f"shift_{axis}"]) for axis in range(3)] == pytest.approx(shift, abs=0.1)


def test_masks_that_the_model_cannot_judge_are_named(shapeloss, save_mask, model_2d):
    model_2d.save("model.safetensors")
    save_mask("a", kidney(2, 0).mask)
    assert "a.npy: " in shapeloss(*SCORE, "--spacing", 0.002, fails=True)
    assert "one of the inputs" in shapeloss(*SCORE[:3], "-o", "model.safetensors", fails=True)
    save_mask("b", kidney(3, 0).mask)
    assert "b.npy: it is 3D, but the model is 2D" in shapeloss(*SCORE, skips=1)
    assert [bool(row["unusualness"]) for row in read_scores().values()] == [True, False]


def test_a_model_remembers_its_label_and_says_what_is_wrong(shapeloss, save_mask):
    def pair(seed):
        return np.hstack(
            [2 * kidney(2, seed).mask, np.ones((66, 9)), 2 * kidney(2, seed + 50).mask]
        )

    for seed in range(8):
        save_mask(str(seed), pair(seed))
    options = ("--labels", 2, "--pose", "moments", "--spacing", "2x2.5")
    assert "usually 2 organs" in shapeloss("fit", "masks", "-o", "model.safetensors", *options)
    save_mask("single", pair(0) * (np.arange(121) < 65))
    shapeloss(*SCORE)
    rows = read_scores()
    assert next(iter(rows)) == "single"
    assert "1 organ in place of 2" in rows["single"]["note"]
    assert (rows["0"]["organs"], float(rows["0"]["volume"])) == ("2", 5 * np.sum(pair(0) == 2))


def test_a_model_of_crops_takes_the_number_of_organs_from_the_folder(shapeloss, save_mask):
    masks = [kidney(2, seed).mask for seed in range(8)]
    crops = [mask[mask.any(1)][:, mask.any(0)] for mask in masks]
    options = {"spacing": SPACING[2], "pose": "moments", "cells": 600, "progress": False}
    fit_shape_model(crops, **options).save("model.safetensors")
    for seed in range(3):
        save_mask(str(seed), np.hstack(masks[seed : seed + 2]))
    save_mask("single", np.hstack([masks[0], 0 * masks[0]]))
    assert "Most files hold 2 organs" in shapeloss(*SCORE)
    name, row = next(iter(read_scores().items()))
    assert (name, row["note"].split(";")[0]) == ("single", "1 organ in place of 2")
    shapeloss(*SCORE, "--instances", 1)
    assert list(read_scores())[-1] == "single"


def test_an_unusual_place_counts_only_when_asked(shapeloss, save_mask, egg_model, egg):
    save_mask("a", np.pad(egg(0), [(40, 0), (0, 0), (0, 0)]), (2, 2, 3))
    assert "usual place" not in shapeloss("score", egg_model, "masks")
    assert "usual place" in shapeloss("score", egg_model, "masks", "--check-position")


def test_a_model_remembers_its_segment(shapeloss):
    names = {
        "Segment0_Name": "fat",
        "Segment1_Name": "kidney",
        "kinds": ["list", "domain", "domain"],
    }
    Path("masks").mkdir()
    for seed in range(4):
        mask = kidney(2, seed).mask
        layers = np.uint8([binary_dilation(mask, iterations=2), mask])
        nrrd.write(f"masks/{seed}.seg.nrrd", layers, dict(names))
    shapeloss("fit", "masks", "-o", "model.safetensors", "--segment", "kidney", "--pose", "moments")
    shapeloss(*SCORE)
    assert float(read_scores()["3.seg"]["volume"]) == mask.sum()


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1+1"])
def test_a_formula_is_text_in_a_spreadsheet_but_a_negative_number_is_not(name):
    lines = as_csv([{"file": name, "turn": -1.5, "unusualness": math.inf}]).splitlines()
    assert lines[1].decode() == f'"\'{name}",-1.5,""'


def test_control_characters_are_spelled_out():
    rows = [{"file": "\t=é\n\x1b[2J\udce9"}]
    assert as_table(rows, {}).splitlines()[1] == r"\t=é\n\x1b[2J\udce9"
    assert as_csv(rows).decode("utf-8-sig").splitlines()[1] == r'"\t=é\n\x1b[2J\udce9"'


def test_a_volume_of_slices_has_a_threshold_of_its_own_and_may_skip_none(shapeloss, save_mask):
    def volume(seed):
        masks = [kidney(2, 24 * seed + index).mask for index in range(24)]
        apex = kidney(2, seed, scale=0.5).mask
        return np.uint8([mask + 1 * binary_erosion(mask, iterations=2) for mask in [apex, *masks]])

    for seed in range(4):
        save_mask(str(seed), volume(seed), (9, 2, 2))
    options = ("--structures", "1,2", "--slices", "--pose", "moments", "--modes", 3)
    shapeloss("fit", "masks", "-o", "model.safetensors", *options)
    gap, half = volume(0), volume(0)
    gap[4], half[5] = 0, half[5] > 0
    save_mask("gap", gap, (9, 2, 2))
    save_mask("half", half, (9, 2, 2))
    out, rows = shapeloss(*SCORE), read_scores()
    assert rows["gap"]["note"] == "slice 4: empty"
    assert rows["half"]["note"].startswith("slice 5: label 2")
    for_one_slice = ShapeModel.load("model.safetensors").threshold
    assert min(float(rows[name]["unusualness"]) for name in "0123") > for_one_slice
    assert re.search("[23] of 6 are above", out)  # the worst of the fit's own may be among them
