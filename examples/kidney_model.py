"""Fit shape models to real kidneys, and measure them on kidneys that they have not seen.

    python examples/kidney_model.py DATA

DATA holds `kidneys/healthy`: one kidney per file, named like `case_00001_left.nii.gz`. It suits
the masks of KiTS19 (Heller et al., arXiv:1904.00445).
"""

import argparse
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation
from scipy.stats import ortho_group

import shapeloss as sl

MODES = 19
STEP = 1.5  # the voxels of moved kidneys, in millimetres


class Kidney(NamedTuple):
    """A mask whose first axis runs from the patient's left to right."""

    name: str
    mask: np.ndarray
    spacing: tuple[float, ...]

    def as_left(self) -> "Kidney":
        return self._replace(mask=self.mask[::-1].copy()) if "right" in self.name else self

    def distances(self) -> np.ndarray:
        mask = torch.as_tensor(self.mask)[None, None]
        return sl.signed_distance(mask, spacing=self.spacing)[0, 0].numpy()

    def moved(self, rotation: np.ndarray, shift: np.ndarray, scale: float = 1.0) -> "Kidney":
        """The kidney at `scale * rotation @ x + shift`, resampled by SciPy onto a roomy grid."""
        extent = np.abs(rotation) @ np.multiply(self.mask.shape, self.spacing) * scale
        shape = np.ceil((extent + 2 * np.abs(shift)) / STEP).astype(int)
        back = rotation.T / scale / np.array(self.spacing)[:, None]
        offset = (np.array(self.mask.shape) - 1) / 2 - back @ (STEP * (shape - 1) / 2 + shift)
        soft = ndimage.affine_transform(
            self.mask.astype(np.float32), back * STEP, offset, tuple(shape), order=1
        )
        return Kidney(self.name, soft > 0.5, (STEP,) * 3)


def split_by_case(folder: Path) -> tuple[list[Kidney], list[Kidney]]:
    """Hold out every fifth case, with both of its kidneys."""
    paths = sl.io.list_masks(folder)
    held_out = sorted({path.name.split("_")[1] for path in paths})[4::5]
    seen: list[Kidney] = []
    unseen: list[Kidney] = []
    for path in paths:
        labels, spacing = sl.io.read_mask(path)
        kidney = Kidney(path.name, labels > 0, spacing)
        (unseen if path.name.split("_")[1] in held_out else seen).append(kidney)
    return seen, unseen


def fit(kidneys: list[Kidney], pose: Literal["stn", "moments"]) -> sl.ShapeModel:
    _, masks, spacings = zip(*kidneys, strict=True)
    start = time.perf_counter()
    model = sl.fit_shape_model(masks, spacing=spacings, modes=MODES, pose=pose)
    seconds = time.perf_counter() - start
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts in kB
    print(
        f"  Fit with pose={pose!r}: {seconds:.0f} s; the process has peaked at {gigabytes:.2f} GB; "
        f"{MODES} modes hold {model.summary.variance_ratios[:MODES].sum():.1%} of the variance"
    )
    return model


def encode(model: sl.ShapeModel, kidney: Kidney, sdm: np.ndarray | None = None) -> sl.ShapeCode:
    """The code of the kidney, or of a faulty map `sdm` of it."""
    sdm = kidney.distances() if sdm is None else sdm
    return model.encode(torch.as_tensor(sdm).float()[None, None], spacing=kidney.spacing)


def rebuilt_dice(model: sl.ShapeModel, kidney: Kidney, code: sl.ShapeCode) -> float:
    rebuilt = model.decode(code, kidney.mask.shape, spacing=kidney.spacing)[0, 0].numpy() < 0
    return 200 * (rebuilt & kidney.mask).sum() / (rebuilt.sum() + kidney.mask.sum())


def pose_error(found: sl.Pose, wanted: sl.Pose) -> tuple[float, float, float]:
    """In degrees, millimetres and per cent. The wrong mirror image counts as half a turn."""
    relative = (found.rotation @ wanted.rotation.mT)[0].numpy()
    mirrored = np.linalg.det(relative) < 0
    return (
        180.0 if mirrored else np.degrees(Rotation.from_matrix(relative).magnitude()),
        (found.translation - wanted.translation).norm().item(),
        100 * (found.scale / wanted.scale - 1).abs().item(),
    )


def describe(errors: list[tuple[float, float, float]]) -> str:
    degrees, millimetres, per_cent = np.median(errors, axis=0)
    lost = sum(error[0] > 45 for error in errors)
    return f"{degrees:.2f}°, {millimetres:.2f} mm, {per_cent:.2f}% ({lost} off by over 45°)"


def show_rebuilding(title: str, model: sl.ShapeModel, kidneys: list[Kidney]) -> None:
    scores = [rebuilt_dice(model, kidney, encode(model, kidney)) for kidney in kidneys]
    print(f"  {title}: mean Dice {np.mean(scores):.1f}, lowest {min(scores):.1f}")


def show_following(model: sl.ShapeModel, kidneys: list[Kidney]) -> None:
    """Move each kidney by a known pose, and compare the change in the pose that is found."""
    rng, errors = np.random.default_rng(0), []
    for kidney in kidneys:
        rotation = Rotation.from_rotvec(rng.uniform(0, 30) * direction(rng), degrees=True)
        move = rotation.as_matrix(), rng.uniform(0, 10) * direction(rng), rng.uniform(0.9, 1.1)
        known = sl.Pose(*(torch.tensor(part).float()[None] for part in move))
        wanted = known.compose(encode(model, kidney).pose)
        errors.append(pose_error(encode(model, kidney.moved(*move)).pose, wanted))
    print(f"  Moved by up to 30°, 10 mm and 10%: median error {describe(errors)}")


def direction(rng: np.random.Generator) -> np.ndarray:
    vector = rng.normal(size=3)
    return vector / np.linalg.norm(vector)


def ball_on_surface(sdm: np.ndarray, radius: float, rng: np.random.Generator) -> np.ndarray:
    centre = rng.choice(np.argwhere(np.abs(sdm) < STEP))
    offsets = np.moveaxis(np.indices(sdm.shape), 0, -1) - centre
    return STEP * np.linalg.norm(offsets, axis=-1) - radius


def wavy(sdm: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    noise = ndimage.gaussian_filter(rng.normal(size=sdm.shape), 6 / STEP, mode="wrap")
    return sdm + 2 * noise / noise.std()


def shadowed(sdm: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Lose a slab across the long axis, as behind a rib."""
    height = STEP * np.arange(sdm.shape[2])
    middle = rng.choice(height[(sdm < 0).any((0, 1))])
    return np.maximum(sdm, 7.5 - np.abs(height - middle))


# How a network's maps go wrong. The STN's training has balls in it, but no waves or slabs.
FAULTS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "A surface that waves by 2 mm": wavy,
    "A leak of radius 20 mm": lambda sdm, rng: np.minimum(sdm, ball_on_surface(sdm, 20, rng)),
    "A bite of radius 20 mm": lambda sdm, rng: np.maximum(sdm, -ball_on_surface(sdm, 20, rng)),
    "A shadow 15 mm thick": shadowed,
}


def show_robustness(models: dict[str, sl.ShapeModel], kidneys: list[Kidney]) -> None:
    """How far a fault moves the pose from the clean map's, and what is then rebuilt."""
    kidneys = [kidney.moved(np.eye(3), np.zeros(3)) for kidney in kidneys]
    kidneys = [kidney._replace(mask=np.pad(kidney.mask, 12)) for kidney in kidneys]
    for title, fault in FAULTS.items():
        rng = np.random.default_rng(0)
        maps = [fault(kidney.distances(), rng) for kidney in kidneys]
        print(f"  {title}")
        for name, model in models.items():
            errors, scores = [], []
            for kidney, sdm in zip(kidneys, maps, strict=True):
                code = encode(model, kidney, sdm)
                errors.append(pose_error(code.pose, encode(model, kidney).pose))
                scores.append(rebuilt_dice(model, kidney, code))
            print(f"    {name:8}{describe(errors)}, Dice with the truth {np.mean(scores):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder that holds kidneys/healthy")
    seen, unseen = split_by_case(parser.parse_args().data / "kidneys" / "healthy")
    print(f"{len(seen)} kidneys to fit, {len(unseen)} unseen, {torch.get_num_threads()} thread(s)")

    print("Right kidneys mirrored")
    model = fit([kidney.as_left() for kidney in seen], "stn")
    show_rebuilding("Unseen", model, [kidney.as_left() for kidney in unseen])
    show_following(model, [kidney.as_left() for kidney in unseen])

    print("Both sides as they come")
    rotations = ortho_group.rvs(3, len(unseen), random_state=0)
    tumbled = [k.moved(turn, np.zeros(3)) for k, turn in zip(unseen, rotations, strict=True)]
    models: dict[str, sl.ShapeModel] = {}
    for pose in ("stn", "moments"):
        models[pose] = fit(seen, pose)
        show_rebuilding("Unseen", models[pose], unseen)
        show_rebuilding("In random rotations and reflections", models[pose], tumbled)

    print("Faulty maps: the median change of pose")
    show_robustness(models, unseen)


if __name__ == "__main__":
    main()
