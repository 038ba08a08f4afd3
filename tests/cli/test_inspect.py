import base64
import io
import struct
from html.parser import HTMLParser
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from phantoms import fit_kidneys, kidney
from PIL import Image
from scipy.ndimage import binary_erosion

import shapeloss as sl


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_the_report_stands_alone_and_keeps_names_as_text(shapeloss, dims):
    names = [f"<script>alert({seed})</script> & $é$.png" for seed in range(5)]
    model = fit_kidneys(dims, 5, names=names, modes=2, cells=1000, pose="moments")
    model.save("a&b.safetensors")
    assert f"5, in {dims}D" in shapeloss("inspect", "a&b.safetensors")

    page = Page("a&b.html")
    assert "script" not in page.tags
    ranked = [names[row] for row in np.argsort(-model.summary.held_out_scores)]
    assert [text for text in page.texts if text in names] == ranked
    assert len(page.links) == 10  # the mean, two modes, the variance, the Dice and five masks
    for link in page.links:
        content = base64.b64decode(link.removeprefix("data:image/png;base64,"), validate=True)
        assert np.asarray(Image.open(io.BytesIO(content)).convert("L")).std() > 5


@pytest.mark.parametrize(("content", "cause"), [(None, "no shape model file"), (b"PK", "damaged")])
def test_what_is_no_model_is_named(shapeloss, content, cause):
    if content:
        Path("a.safetensors").write_bytes(content)
    assert cause in shapeloss("inspect", "a.safetensors", fails=True)


def test_the_report_never_replaces_the_model(shapeloss, model_2d):
    model_2d.save("model.html")
    assert "one of the inputs" in shapeloss("inspect", "model.html", fails=True)


def enclosed_volume(corners):
    """By the divergence theorem: positive if the surface is closed and faces outwards."""
    return np.linalg.det(corners - 1000).sum() / 6


def test_the_mean_shape_as_labels_and_as_meshes(shapeloss, egg_model, egg, monkeypatch):
    monkeypatch.setattr("shapeloss.cli.inspect.render_report", lambda *_: "")
    shapeloss("inspect", egg_model, "-o", "a.html", "--mean", "a.nii.gz", "--mesh", "a.stl")
    shapeloss("inspect", egg_model, "-o", "a.html", "--mesh", "a.obj")
    image = nib.load("a.nii.gz")
    labels, voxel = np.asarray(image.dataobj), np.prod(image.header.get_zooms())
    for label in (2, 5):
        typical = np.median([12 * np.sum(egg(seed) == label) for seed in range(8)])
        assert voxel * np.sum(labels == label) == pytest.approx(typical, rel=0.1)
    wall, core = (nib.affines.apply_affine(image.affine, np.argwhere(labels == k)) for k in (2, 5))
    assert (core.mean(0) - wall.mean(0))[0] > 4  # to the right, as in the files

    rows = [line.split() for line in Path("a.obj").read_text().splitlines()]
    assert [row[1] for row in rows if row[0] == "o"] == ["label_2", "label_5"]
    vertices, faces = (np.array([row[1:] for row in rows if row[0] == k], float) for k in "vf")
    corners = vertices[faces.astype(int) - 1]
    assert enclosed_volume(corners) == pytest.approx(voxel * np.count_nonzero(labels), rel=0.02)
    assert vertices.min(0) == pytest.approx(wall.min(0), abs=0.8)
    triangles = struct.iter_unpack("<12fH", Path("a.stl").read_bytes()[84:])
    assert np.reshape([t[3:12] for t in triangles], (-1, 3, 3)) == pytest.approx(corners, abs=1e-3)


def test_a_flat_model_has_no_mesh(shapeloss, model_2d):
    model_2d.save("a.safetensors")
    assert "3D model" in shapeloss("inspect", "a.safetensors", "--mesh", "a.stl", fails=True)


def test_each_structure_has_its_colour_in_the_report(shapeloss):
    masks = [np.uint8(kidney(2, seed).mask) for seed in range(5)]
    labels = [mask + 2 * binary_erosion(mask, iterations=4) for mask in masks]
    options = {"structures": [1, 3], "modes": 1, "cells": 1000, "pose": "moments"}
    sl.fit_shape_model(labels, **options, progress=False).save("a.safetensors")
    shapeloss("inspect", "a.safetensors")
    page = Page("a.html")
    assert {"label 1", "label 3"} <= set(page.texts)
    for link in (page.links[0], page.links[-1]):  # the mean, and an unusual mask
        picture = Image.open(io.BytesIO(base64.b64decode(link.partition(",")[2]))).convert("RGB")
        hue, saturation, _ = np.moveaxis(np.asarray(picture.convert("HSV")), -1, 0)
        commonest = np.argsort(-np.bincount(hue[saturation > 80]))[:2] * 360 / 255
        assert sorted(commonest) == pytest.approx([164, 202], abs=3)  # green and sky blue
