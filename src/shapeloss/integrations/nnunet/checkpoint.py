"""The shape loss's state, which travels in the optimiser's part of nnU-Net's checkpoint."""

from typing import Any

import torch

from shapeloss.losses.shape import ShapeLoss

_KEY = "shape_loss"


def save_with(optimizer: torch.optim.Optimizer, loss: ShapeLoss) -> None:
    """Have the optimiser's `state_dict` hold the loss's, and restore it."""

    def save(_: Any, state: dict[str, Any]) -> None:
        state[_KEY] = loss.state_dict()

    def load(_: Any, state: dict[str, Any]) -> None:
        if "0.steps" in state[_KEY]:
            _migrate(state, loss)
        loss.load_state_dict(state.pop(_KEY))

    optimizer.register_state_dict_post_hook(save)
    optimizer.register_load_state_dict_pre_hook(load)


def _migrate(state: dict[str, Any], loss: ShapeLoss) -> None:
    """Format 1 had one `ShapeLoss` per structure. Join them into a format 1 loss of them all."""
    joined: dict[str, torch.Tensor] = {}
    for key, tensor in state[_KEY].items():
        index, name = key.split(".", 1)
        name = name.replace("structures.0.", f"structures.{index}.")
        joined[name] = (
            torch.cat([joined[name], tensor]) if name in joined and tensor.ndim else tensor
        )
    state[_KEY] = joined
    if "weighting.nudge" in joined:  # and so one parameter per structure, each with its momentum
        *others, group = state["param_groups"]
        kept = dict(state["state"])
        momenta = [kept.pop(index) for index in group["params"] if index in kept]
        if momenta:
            kept[group["params"][0]] = {
                name: loss.from_model_order(torch.cat([own[name] for own in momenta]))
                if value.ndim
                else value
                for name, value in momenta[0].items()
            }
        state["state"], state["param_groups"] = (
            kept,
            [*others, group | {"params": group["params"][:1]}],
        )
