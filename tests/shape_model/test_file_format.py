"""Saving and loading, and a stored file of each format that every later version must read."""

import dataclasses
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from phantoms import distances, fit_kidneys, kidney_masks
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import shapeloss as sl

# Fitted to 12 synthetic 2D kidneys. Never write it anew: a new format gets a file of its own.
GOLDEN = Path(__file__).parents[1] / "golden" / "model_format_1.safetensors"
# Fitted to 8 images of two synthetic 2D hearts, and a blank one.
GOLDEN_2 = GOLDEN.with_name("model_format_2.safetensors")


def metadata_of(path):
    with safe_open(path, framework="pt") as file:
        return file.metadata()


def golden_outputs(model, device):
    rows, columns = np.indices((60, 50)) - np.array([28, 26])[:, None, None]
    bean = (rows / 21) ** 2 + ((columns - 0.012 * rows**2 + 0.2 * rows) / (9 + rows / 12)) ** 2 < 1
    code = model.encode(
        sl.signed_distance(torch.tensor(bean, device=device)[None, None], spacing=(2, 2.5))
    )
    outputs = code.pose._asdict() | {"coefficients": code.coefficients}
    outputs["decoded"] = model.decode(code, bean.shape)[0, 0, 28, 14:38:2]
    return {name: values.flatten().tolist() for name, values in outputs.items()}


def test_the_golden_file_gives_its_stored_outputs(device):
    stored = json.loads(GOLDEN.with_suffix(".json").read_text())
    outputs = golden_outputs(sl.ShapeModel.load(GOLDEN), device)
    assert outputs.keys() == stored.keys()
    for name, values in stored.items():
        np.testing.assert_allclose(outputs[name], values, atol=2e-3, rtol=1e-3, err_msg=name)


def test_the_golden_file_opens_whole(tmp_path):
    model = sl.ShapeModel.load(GOLDEN)
    assert (model.transformer.method, model.num_modes) == ("stn", 3)
    assert model.summary.spacing == (2.0, 2.5)
    assert model.summary.names == tuple(f"kidney {seed}" for seed in range(12))
    model.save(tmp_path / "again")
    saved, stored = load_file(tmp_path / "again"), load_file(GOLDEN)
    torch.testing.assert_close({name: saved[name] for name in stored}, stored, rtol=0, atol=0)
    again = sl.ShapeModel.load(tmp_path / "again")
    np.testing.assert_equal(dataclasses.asdict(again.summary), dataclasses.asdict(model.summary))
    assert (again.frame, again.structures, again.instances) == (model.frame, None, 1)


def joint_outputs(model, device):
    rows, columns = np.indices((60, 50)) - np.array([25, 25])[:, None, None]
    reach, beside = np.hypot(rows / 13, columns / 9), np.hypot((rows - 12) / 10, (columns - 4) / 7)
    labels = torch.tensor(np.select([reach < 0.6, reach < 1, beside < 1], [1, 2, 3]), device=device)
    masks = torch.stack([labels == label for label in (1, 2, 3)])[None]
    code = model.encode(sl.signed_distance(masks, spacing=(2, 2.5)), spacing=(2, 2.5))
    outputs = code.pose._asdict() | {"coefficients": code.coefficients}
    outputs["decoded"] = model.decode(code, labels.shape, spacing=(2, 2.5))[0, :, 10:50:5, 26]
    return {name: values.flatten().tolist() for name, values in outputs.items()}


def test_the_golden_file_of_format_2_opens_whole_and_gives_its_stored_outputs(device, tmp_path):
    model, stored = (
        sl.ShapeModel.load(GOLDEN_2),
        json.loads(GOLDEN_2.with_suffix(".json").read_text()),
    )
    for name, values in joint_outputs(model, device).items():
        np.testing.assert_allclose(values, stored[name], atol=2e-3, rtol=1e-3, err_msg=name)
    assert (model.structures, model.instances) == (((1,), (2,), (3,)), 2)
    summary = model.summary
    assert (summary.axes, summary.notes, summary.left_out) == ("RA", {"by": "é"}, {"8": "empty"})
    assert [count.usual for count in model.topology.holes] == [0, 1, 0, 0]
    model.save(tmp_path / "again")
    torch.testing.assert_close(load_file(tmp_path / "again"), load_file(GOLDEN_2), rtol=0, atol=0)
    assert metadata_of(tmp_path / "again") == metadata_of(GOLDEN_2)


@pytest.mark.parametrize("golden", [GOLDEN, GOLDEN_2])
def test_any_zeroed_block_and_a_nan_in_the_frame_are_noticed(golden, tmp_path):
    content, path = golden.read_bytes(), tmp_path / "model"
    for start in range(0, len(content) - 4096, 2048):
        path.write_bytes(content[:start] + bytes(4096) + content[start + 4096 :])
        with pytest.raises(ValueError, match="damaged"):
            sl.ShapeModel.load(path)
    frame = json.dumps(json.loads(metadata_of(golden)["frame"]) | {"radius": float("nan")})
    save_file(load_file(golden), path, metadata_of(golden) | {"frame": frame})
    with pytest.raises(ValueError, match="damaged"):
        sl.ShapeModel.load(path)


def test_one_changed_bit_fails_the_checksum(tmp_path):
    content = bytearray(GOLDEN_2.read_bytes())
    content[len(content) // 8 * 4] ^= 1
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(ValueError, match="checksum"):
        sl.ShapeModel.load(tmp_path / "model")


def test_saving_keeps_a_files_mode_and_the_link_to_it(model_2d, tmp_path):
    private, link = tmp_path / "private", tmp_path / "link"
    private.touch(0o600)
    link.symlink_to(private)
    model_2d.save(link)
    assert link.is_symlink()
    assert private.stat().st_mode & 0o777 == 0o600
    assert sl.ShapeModel.load(private).num_modes == 6


@pytest.mark.parametrize("pose", ["stn", "moments", "none"])
def test_a_loaded_model_is_the_saved_one(dims, pose, tmp_path, device):
    spacing = [np.float32(3.3), np.float64(4), np.int64(4)][:dims]
    names = ["Müller <1>", '"b"', "c"]
    model = fit_kidneys(dims, 3, pose=pose, spacing=spacing, names=names, cells=600, stn_steps=2)
    model.to(device).save(tmp_path / "new folder" / "model.safetensors")
    loaded = sl.ShapeModel.load(str(tmp_path / "new folder" / "model.safetensors"))
    sdm = distances(kidney_masks(dims, [100], device))
    torch.testing.assert_close(loaded.encode(sdm), model.encode(sdm), rtol=0, atol=0)
    np.testing.assert_equal(dataclasses.asdict(loaded.summary), dataclasses.asdict(model.summary))
    assert (loaded.transformer.method, loaded.frame) == (pose, model.frame)
    assert not list(loaded.parameters())


def test_a_loaded_model_does_not_depend_on_its_file(tmp_path):
    path = tmp_path / "model"
    path.write_bytes(GOLDEN.read_bytes())
    state, model = torch.get_rng_state(), sl.ShapeModel.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    torch.testing.assert_close(model.state_dict(), sl.ShapeModel.load(GOLDEN).state_dict())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_save_leaves_the_old_file(step, model_2d, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    path = tmp_path / "model"
    path.write_bytes(b"the old model")
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(OSError, match="No space"):
        model_2d.save(path)
    assert path.read_bytes() == b"the old model"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("kept", [0, 5, 100, 10_000, -1])
def test_a_truncated_file_is_named(kept, tmp_path):
    (tmp_path / "cut").write_bytes(GOLDEN.read_bytes()[:kept])
    with pytest.raises(ValueError, match="cut is truncated"):
        sl.ShapeModel.load(tmp_path / "cut")


def test_foreign_and_missing_files_are_named(tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "checkpoint")
    save_file({"weight": torch.ones(2)}, tmp_path / "weights")
    (tmp_path / "pickled").write_bytes(pickle.dumps([1, 2, 3]))
    for name in ("checkpoint", "weights", "pickled"):
        with pytest.raises(ValueError, match=f"{name} is .*not a shape model"):
            sl.ShapeModel.load(tmp_path / name)
    for path in (tmp_path / "missing", tmp_path):
        with pytest.raises(FileNotFoundError, match="no shape model file"):
            sl.ShapeModel.load(path)


def test_a_newer_file_asks_for_an_upgrade(tmp_path):
    save_file({"new": torch.ones(1)}, tmp_path / "model", metadata_of(GOLDEN) | {"version": "3"})
    with pytest.raises(ValueError, match=r"version 3, newer .* Upgrade"):
        sl.ShapeModel.load(tmp_path / "model")


@pytest.mark.parametrize(
    "name",
    [
        "basis.modes",
        "basis.mean",
        "basis.deviations",
        "transformer.network.readout",
        "summary.scales",
    ],
)
@pytest.mark.parametrize("damage", [None, lambda t: t[1:], lambda t: t * torch.nan])
def test_a_damaged_part_is_noticed(name, damage, tmp_path):
    tensors = load_file(GOLDEN)
    part = tensors.pop(name)
    save_file(
        tensors | ({name: damage(part)} if damage else {}), tmp_path / "model", metadata_of(GOLDEN)
    )
    with pytest.raises(ValueError, match="damaged"):
        sl.ShapeModel.load(tmp_path / "model")
