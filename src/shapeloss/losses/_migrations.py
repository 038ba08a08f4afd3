"""Older checkpoints, brought to today's format as they load. docs/composing.md has the formats."""

from typing import Any

import torch
from torch import Tensor, nn

from shapeloss.losses._checkpoints import (
    FORMAT,
    OTHER_MODEL,
    OTHER_TERMS,
    TOLERANCE,
    ModelSignature,
    Signature,
    read_facts,
    write_facts,
)
from shapeloss.shape_model.fitted import FittedModel

State = dict[str, Tensor]


def migrate_models(
    loss: nn.Module, state: State, prefix: str, models: dict[str, FittedModel]
) -> bool:
    """From format 1, which held whole models, to their signatures. Returns whether it was one.

    Args:
        loss: The loss that is loading. The checkpoint is refused unless the models are its own.
        state: The checkpoint.
        prefix: What the loss's keys start with.
        models: Each of its models, by what format 1 put before that model's keys.
    """
    if not any(key.startswith(prefix + name) for key in state for name in models):
        return False
    for name, model in models.items():
        stored, own = _pop_under(state, prefix + name), model.state_dict()
        if not all(_alike(stored.get(key), own[key]) for key in ("basis.mean", "basis.deviations")):
            raise RuntimeError(OTHER_MODEL)
    for name, module in loss.named_modules(remove_duplicate=False):
        if isinstance(module, ModelSignature):
            state.update(module.state_dict(prefix=f"{prefix}{name}."))
    return True


def migrate_format_1(loss: Any, state: State, prefix: str) -> None:
    """Bring a `ShapeLoss`'s checkpoint of format 1 to format 2, by naming its variances."""
    models = loss.organs.models if loss.organs else []
    by_key = {f"structures.{n}.model.": model for n, model in enumerate(models)}
    if not migrate_models(loss, state, prefix, by_key):
        return
    state[prefix + "status_counts"] = state.pop(prefix + "_sightings")
    if loss.weighting and (variances := state.get(prefix + "weighting.log_variances")) is not None:
        names = format_1_names(loss, len(variances))
        state[prefix + "signature.facts"] = write_facts({"terms": names, "norms": []})


def format_1_names(loss: Any, count: int) -> list[str]:
    """The names of `count` variances, which format 1 listed model by model and without names."""
    parts = dict(zip(loss.groups, loss.parts, strict=True))
    features = [
        name for group in ("pose", "modes") if group in parts for name in parts[group].names
    ]
    for groups in ({*loss.groups}, {*loss.groups, "band"}):  # the default had "band" too
        voxelwise = [group for group in ("voxels", "band", "sdm") if group in groups]
        names = []
        for prefix in loss.organs.prefixes:
            names += [prefix + group for group in voxelwise]
            names += [name for name in features if name.startswith(prefix)]
        if len(names) == count:
            return names
    raise RuntimeError(OTHER_TERMS.format(stored=f"{count} terms", own=list(loss.names)))


def migrate_terms(loss: Any, state: State, prefix: str) -> None:
    """Bring a composite's checkpoint of format 2 to format 3. Variances go by their names."""
    for index, part in enumerate(loss.parts):
        if not hasattr(part, "loss"):  # a term with its own `forward` used to be wrapped
            own = f"{prefix}parts.{index}."
            state.update(
                {own + key: value for key, value in _pop_under(state, own + "loss.").items()}
            )
    stored = read_facts(state, prefix + "signature.")
    if stored is None or stored.get("format") == FORMAT or not loss.weighting:
        return
    signature: Signature = loss.signature
    # `ShapeLoss` had one norm for all its groups, by default "l1".
    norms = [loss.norm or "l1"] if hasattr(loss, "norm") else signature.facts["norms"]
    if not set(stored["norms"]) - {None} <= set(norms):
        raise RuntimeError(OTHER_TERMS.format(stored=stored["norms"], own=norms))
    migrate_variances(state, prefix + "weighting.")
    for key in (prefix + "weighting.log_variances", prefix + "weighting.history"):
        if key in state:
            state[key] = carry_over(state[key], stored["terms"], loss.names)
    state.update(signature.state_dict(prefix=prefix + "signature."))


def carry_over(values: Tensor, stored: list[str], names: tuple[str, ...]) -> Tensor:
    """One value for each of today's `names`, from one for each name that format 2 `stored`.

    The surface cross-entropy had a value for each structure, and takes their mean. The group
    `"moments"` is new and starts at 0, and the default no longer has the group `"band"`.
    """
    rows = [
        [stored.index(name)]
        if name in stored
        else [row for row, old in enumerate(stored) if old.endswith("/" + name)]
        for name in names
    ]
    kept = {stored[row] for own in rows for row in own}
    dropped = {old.rpartition("/")[2] for old in stored if old not in kept}
    added = {name.partition("_")[0] for name, own in zip(names, rows, strict=True) if not own}
    if not (dropped <= {"band"} and added <= {"moments"}):
        raise RuntimeError(OTHER_TERMS.format(stored=stored, own=list(names)))
    return torch.stack([values[own].mean() if own else values.new_zeros(()) for own in rows])


def migrate_variances(state: State, prefix: str) -> None:
    """Before format 3, the optimiser's last step lay beside the learnable variances."""
    if prefix + "nudge" in state:
        state[prefix + "log_variances"] = state[prefix + "log_variances"] + state.pop(
            prefix + "nudge"
        )
        del state[prefix + "history"]


def _pop_under(state: State, prefix: str) -> State:
    keys = [key for key in state if key.startswith(prefix)]
    return {key.removeprefix(prefix): state.pop(key) for key in keys}


def _alike(stored: Tensor | None, own: Tensor) -> bool:
    if stored is None or stored.shape != own.shape:
        return False
    return bool((stored.to(own) - own).norm() <= TOLERANCE * own.norm())
