"""What ties a loss's `state_dict` to its terms and its shape models.

Format 1 held every tensor of the shape models. Format 2 holds a few numbers that identify them.
"""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shapeloss.shape_model.model import ShapeModel

# Fits of the same masks on two machines agree to this, and fits of other masks do not.
_TOLERANCE = 2e-3

_OTHER_MODEL = (
    "The checkpoint was made with another shape model than this loss has. Build the loss with the "
    "model that the training began with: keep it with ShapeModel.save."
)


class Signature(nn.Module):
    """Facts that are saved in a checkpoint, and that must be the same when one is loaded."""

    def __init__(self, **facts: Any) -> None:
        super().__init__()
        self.facts = json.loads(json.dumps(facts))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        text = json.dumps(self.facts).encode()
        destination[prefix + "facts"] = torch.tensor(list(text), dtype=torch.uint8)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        *_, missing, _, _ = arguments
        if prefix + "facts" not in state_dict:
            missing.append(prefix + "facts")
        self.verify(state_dict, prefix)

    def verify(self, state_dict: dict[str, Tensor], prefix: str) -> None:
        """Refuse a checkpoint whose facts differ. Call it early, so that no state has changed."""
        if prefix + "facts" in state_dict:
            self._compare(json.loads(bytes(state_dict[prefix + "facts"].tolist())))

    def _compare(self, stored: dict[str, Any]) -> None:
        for name, value in self.facts.items():
            if stored.get(name) != value:
                raise RuntimeError(
                    f"The checkpoint calibrates the {name} {stored.get(name)!r:.200}, but this "
                    f"loss has {value!r:.200}. Build the loss as it was in that training."
                )


class ModelSignature(Signature):
    """The same for shape models, whose numbers may differ by rounding."""

    def __init__(self, models: Sequence[ShapeModel]) -> None:
        super().__init__(models=[fingerprint(model) for model in models])

    def _compare(self, stored: dict[str, Any]) -> None:
        ours, theirs = (torch.tensor(facts["models"]) for facts in (self.facts, stored))
        if not (ours.shape == theirs.shape and ours.allclose(theirs, rtol=_TOLERANCE)):
            raise RuntimeError(_OTHER_MODEL)


def migrate_models(
    loss: nn.Module, state_dict: dict[str, Tensor], prefix: str, models: dict[str, ShapeModel]
) -> bool:
    """Replace a format 1 checkpoint's models by signatures, and return whether it was one.

    It is refused unless those models are the loss's own.

    Args:
        loss: The loss that is loading.
        state_dict: The checkpoint.
        prefix: What the loss's keys start with.
        models: Each of its models, by what format 1 put before that model's keys.
    """
    if not any(key.startswith(prefix + name) for key in state_dict for name in models):
        return False
    for name, model in models.items():
        keys = [key for key in state_dict if key.startswith(prefix + name)]
        stored = {key.removeprefix(prefix + name): state_dict.pop(key) for key in keys}
        own = model.state_dict()
        if not all(_alike(stored.get(key), own[key]) for key in ("basis.mean", "basis.deviations")):
            raise RuntimeError(_OTHER_MODEL)
    for name, module in loss.named_modules(remove_duplicate=False):
        if isinstance(module, Signature):
            state_dict.update(module.state_dict(prefix=f"{prefix}{name}."))
    return True


def _alike(stored: Tensor | None, own: Tensor) -> bool:
    if stored is None or stored.shape != own.shape:
        return False
    return bool((stored.to(own) - own).norm() <= _TOLERANCE * own.norm())


def fingerprint(model: ShapeModel) -> list[float]:
    """A few numbers that tell one fit from another."""
    frame, basis = model.frame, model.basis
    depth = (frame.truncation - basis.mean).norm().item()
    variation = [basis.deviations[0].item(), basis.deviations.sum().item()]
    return [model.num_modes, basis.mean.numel(), frame.step, frame.radius, depth, *variation]
