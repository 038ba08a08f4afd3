"""A fold's shape models: which structures get one, their fit, and their files."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

from shapeloss.api import ShapeModel
from shapeloss.fit.pipeline import fit_shape_model
from shapeloss.fit.selection import LeftOutWarning, TooFewOrgans
from shapeloss.integrations.nnunet.census import Census, Sight
from shapeloss.integrations.nnunet.labels import Labels, name_of

# Fewer organs hardly show how one varies. More cases add little to a few dozen modes.
MIN_ORGANS, MAX_CASES = 4, 300
# The cases that choose the structures. The rest are searched only for the chosen ones.
_SURVEYED = 50


def fit_models(
    folder: Path,
    cases: Iterator[tuple[str, np.ndarray]],
    structures: Sequence[Labels],
    census: Census,
    most: int | None,
    options: Mapping[str, Any],
) -> dict[Labels, str]:
    """Fit models into `folder`. Under DDP, the ranks share the fits and wait for each other.

    Args:
        folder: Where they are saved.
        cases: Named label maps, which are read once.
        structures: The candidates.
        census: An empty one.
        most: Choose this many at most, of those that a patch can show whole. `None` tries all.
        options: For `fit_shape_model`.

    Returns:
        For each structure, the reason to give if it has no model now.
    """
    census.read(islice(cases, _SURVEYED), structures)
    too_few = f"A model needs {MIN_ORGANS} whole organs."
    reasons = {labels: f"{too_few} {census.describe(labels)}" for labels in structures}
    chosen = list(structures)
    if most is not None:
        whole = {labels: census.sights[labels][Sight.WHOLE] for labels in structures}
        ranked = sorted((s for s in whole if whole[s] >= MIN_ORGANS), key=lambda s: -whole[s])
        chosen = ranked[:most]
        reasons |= dict.fromkeys(ranked[most:], f"max_models is {most}. Raise it for more.")

    rank, ranks = (dist.get_rank(), dist.get_world_size()) if _is_ddp() else (0, 1)
    own = chosen[rank::ranks]
    census.read(cases, own)
    for labels in own:
        if (model := _fit(census, labels, options)) is not None:
            model.save(_path(folder, labels))
    _wait_for_all()
    return reasons


def remove_models(folder: Path) -> None:
    """Delete those of an earlier training, which a new one would take for its own."""
    for path in folder.glob("shape_model_*.safetensors"):
        path.unlink(missing_ok=True)  # another rank may be quicker
    _wait_for_all()


def load_models(folder: Path, structures: Sequence[Labels]) -> dict[Labels, ShapeModel]:
    """The models that `folder` holds of these structures, in their order."""
    paths = {labels: _path(folder, labels) for labels in structures}
    return {labels: ShapeModel.load(path) for labels, path in paths.items() if path.exists()}


def _fit(census: Census, labels: Labels, options: Mapping[str, Any]) -> ShapeModel | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LeftOutWarning)  # the log says how many went in
        try:
            model = fit_shape_model(
                census.examples(labels),
                structures=[labels],
                spacing=census.spacing,
                ignore_index=census.hidden,
                **options,
            )
        except TooFewOrgans:
            return None
    return model if len(model.summary.names) >= MIN_ORGANS else None


def _path(folder: Path, labels: Labels) -> Path:
    return folder / f"shape_model_{name_of(labels)}.safetensors"


def _is_ddp() -> bool:
    return dist.is_available() and dist.is_initialized()


def _wait_for_all() -> None:
    if _is_ddp():
        dist.barrier()
