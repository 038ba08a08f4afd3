"""The shape models of a task, each fitted once."""

from benchmarks.accuracy.tasks import Task
from benchmarks.caching import lock
from shapeloss import ShapeModel, fit_shape_model


def shape_model(task: Task, masks: str = "own", pose: str = "stn") -> ShapeModel:
    """A default fit on the labelled scans' `"own"` masks, or on `"other"` masks with no images."""
    path = task.cache / f"{masks}-masks_{pose}.safetensors"
    with lock(path):
        if not path.exists():
            chosen = _masks(task, masks)
            fit_shape_model(chosen, spacing=task.spacing, pose=pose, progress=False).save(path)
    return ShapeModel.load(path)


def count_masks(task: Task, masks: str) -> int:
    return len(_masks(task, masks))


def _masks(task: Task, masks: str):
    return {"own": task.labelled_masks, "other": task.other_masks}[masks]
