"""What ties a loss's `state_dict` to its terms and its shape models."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shapeloss.shape_model.fitted import FittedModel

FORMAT = 3
# Fits of the same masks on two machines agree to this, and fits of other masks do not.
TOLERANCE = 2e-3

OTHER_MODEL = (
    "The checkpoint was made with another shape model than this loss has. Build the loss with the "
    "model that the training began with: keep it with ShapeModel.save."
)
OTHER_TERMS = (
    "The checkpoint calibrates {stored!s:.200}, but this loss has {own!s:.200}. "
    "Build the loss as it was in that training."
)


class Signature(nn.Module):
    """Facts that are saved in a checkpoint, and that must be the same when one is loaded."""

    def __init__(self, **facts: Any) -> None:
        super().__init__()
        self.facts = json.loads(json.dumps(facts))

    def verify(self, state_dict: dict[str, Tensor], prefix: str) -> None:
        """Refuse a checkpoint whose facts differ. Call it early, so that no state has changed."""
        if (stored := read_facts(state_dict, prefix)) is not None:
            self._compare(stored)

    def _compare(self, stored: dict[str, Any]) -> None:
        if stored.get("format", 0) > FORMAT:
            raise RuntimeError("The checkpoint is from a newer shapeloss. Upgrade this one.")
        for name, value in self.facts.items():
            if stored.get(name) != value:
                raise RuntimeError(OTHER_TERMS.format(stored=stored.get(name), own=value))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "facts"] = write_facts(self.facts)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        *_, missing, _, _ = arguments
        if prefix + "facts" not in state_dict:
            missing.append(prefix + "facts")
        self.verify(state_dict, prefix)


class ModelSignature(Signature):
    """The same for shape models, whose numbers may differ by rounding."""

    def __init__(self, models: Sequence[FittedModel]) -> None:
        super().__init__(models=[_fingerprint(model) for model in models])

    def _compare(self, stored: dict[str, Any]) -> None:
        ours, theirs = (torch.tensor(facts["models"]) for facts in (self.facts, stored))
        if not (ours.shape == theirs.shape and ours.allclose(theirs, rtol=TOLERANCE)):
            raise RuntimeError(OTHER_MODEL)


def write_facts(facts: dict[str, Any]) -> Tensor:
    """JSON as bytes, since some formats of checkpoints hold nothing but tensors."""
    return torch.tensor(list(json.dumps(facts).encode()), dtype=torch.uint8)


def read_facts(state_dict: dict[str, Tensor], prefix: str) -> dict[str, Any] | None:
    """A signature's stored facts, if there are any."""
    stored = state_dict.get(prefix + "facts")
    return None if stored is None else json.loads(bytes(stored.tolist()))


def _fingerprint(model: FittedModel) -> list[float]:
    """A few numbers that tell one fit from another."""
    frame, basis = model.frame, model.basis
    depth = (frame.truncation - basis.mean).norm().item()
    variation = [basis.deviations[0].item(), basis.deviations.sum().item()]
    return [model.num_modes, basis.mean.numel(), frame.step, frame.radius, depth, *variation]
