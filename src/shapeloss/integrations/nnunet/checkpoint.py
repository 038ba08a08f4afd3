"""What the trainers add to nnU-Net's checkpoint. It travels in the optimiser's part."""

from typing import Any

import torch
from torch import Tensor, nn

from shapeloss.losses._checkpoints import read_facts
from shapeloss.losses._migrations import carry_over, format_1_names
from shapeloss.losses.shape import ShapeLoss

_KEY = "shape_loss"


def save_with(optimizer: torch.optim.Optimizer, module: nn.Module, key: str = _KEY) -> None:
    """Have the optimiser's `state_dict` hold the module's under `key`, and restore it."""

    def save(_: Any, state: dict[str, Any]) -> None:
        state[key] = module.state_dict()

    def load(_: Any, state: dict[str, Any]) -> None:
        if isinstance(module, ShapeLoss):
            state[key] = _join_format_1(state[key])
            if "weighting.nudge" in state[key]:
                _migrate_variances(state, module)
        module.load_state_dict(state.pop(key))

    optimizer.register_state_dict_post_hook(save)
    optimizer.register_load_state_dict_pre_hook(load)


def count_models(path: str) -> int:
    """How many shape models the training behind a checkpoint had."""
    checkpoint = torch.load(path, map_location="cpu", weights_only=False, mmap=True)
    stored = _join_format_1(checkpoint["optimizer_state"][_KEY])
    return len(stored.get("status_counts", stored.get("_sightings", ())))  # a row for each


def _join_format_1(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Format 1 had one `ShapeLoss` per structure. Join them into a format 1 loss of them all."""
    if "0.steps" not in stored:
        return stored
    joined: dict[str, Tensor] = {}
    for key, tensor in stored.items():
        index, name = key.split(".", 1)
        name = name.replace("structures.0.", f"structures.{index}.")
        joined[name] = (
            torch.cat([joined[name], tensor]) if name in joined and tensor.ndim else tensor
        )
    return joined


def _migrate_variances(state: dict[str, Any], loss: ShapeLoss) -> None:
    """Older ones had weight decay and other names, and in format 1 a parameter per structure."""
    facts, count = read_facts(state[_KEY], "signature."), len(state[_KEY]["weighting.nudge"])
    names = format_1_names(loss, count) if facts is None else facts["terms"]
    *others, group = state["param_groups"]
    kept = dict(state["state"])
    if momenta := [kept.pop(index) for index in group["params"] if index in kept]:
        kept[group["params"][0]] = {
            name: carry_over(torch.cat([own[name] for own in momenta]), names, loss.names)
            if value.ndim
            else value
            for name, value in momenta[0].items()
        }
    state["state"] = kept
    state["param_groups"] = [*others, group | {"params": group["params"][:1], "weight_decay": 0}]
