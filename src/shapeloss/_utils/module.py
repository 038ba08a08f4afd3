"""The base class of every module in the library."""

import inspect
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from shapeloss._utils.checks import Problem, error_for


class Module(nn.Module):
    """A module that keeps its state to itself, and reports the bad input that it has met.

    Its state is no buffer, since DDP overwrites buffers with rank 0's, and FSDP casts them to half
    precision. It moves with the module and is saved in the `state_dict`, as a buffer would be.
    """

    _fault: Tensor

    def __init__(self) -> None:
        super().__init__()
        self._state: dict[str, bool] = {}
        self.register_state("_fault", torch.zeros(3, dtype=torch.float32), saved=False)

    def register_state(self, name: str, tensor: Tensor, *, saved: bool = True) -> None:
        """Keep `tensor` as the attribute `name`."""
        self._state[name] = saved
        with torch.inference_mode(False):  # an inference tensor could never train
            setattr(self, name, tensor.to(getattr(self, "_fault", tensor).device, copy=True))

    def check(self) -> None:
        """Raise the `ValueError` behind a NaN result, if bad input caused one since the last check.

        Needed only on an accelerator or under `torch.compile`; otherwise bad input raises at once.
        It waits for the device, so call it once an epoch, or on seeing a NaN.
        """
        records = [module._fault for module in self.modules() if isinstance(module, Module)]
        faults = [record.tolist() for record in records]
        for record in records:
            record.zero_()
        for problem, value, limit in faults:
            if problem:
                raise error_for(Problem(int(problem)), value, limit)

    def move_to(self, like: Tensor) -> None:
        """Move to the device of `like`."""
        if self._fault.device == like.device:
            return
        if torch.compiler.is_compiling():  # Module.to cannot be traced
            for module in self.modules():
                buffers = [name for name, _ in module.named_buffers(recurse=False)]
                for name in (*buffers, *getattr(module, "_state", ())):
                    setattr(module, name, getattr(module, name).to(like.device))
        else:
            with torch.inference_mode(False):  # an inference tensor could never train again
                self.to(like.device)

    def extra_repr(self) -> str:
        """The constructor's options that differ from their defaults."""
        defaults: dict[str, Any] = {}
        for kind in type(self).__mro__:  # a constructor may hand **options on to its base
            parameters = inspect.signature(kind).parameters.values()
            defaults |= {p.name: p.default for p in parameters if p.name not in defaults}
            if all(p.kind is not p.VAR_KEYWORD for p in parameters):
                break
        shown = []
        for name, default in defaults.items():
            value = getattr(self, name, default)
            if isinstance(value, Tensor):
                shown.append(f"{name}=<tensor of shape {tuple(value.shape)}>")
            elif (
                default is not inspect.Parameter.empty and not callable(value) and value != default
            ):
                shown.append(f"{name}={value!r}")
        return ", ".join(shown)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_precision(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            narrowed = converted.is_floating_point() and converted.element_size() < 4
            return tensor.to(converted.device) if narrowed else converted

        for name in self._state:
            setattr(self, name, keep_precision(getattr(self, name)))
        return super()._apply(keep_precision, recurse)

    def _saved_state(self, prefix: str) -> dict[str, Tensor]:
        return {prefix + name: getattr(self, name) for name, saved in self._state.items() if saved}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(self._saved_state(prefix))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        *_, missing, _, errors = arguments
        for key, tensor in self._saved_state(prefix).items():
            stored = state_dict.pop(key, None)
            if stored is None:
                missing.append(key)
            elif stored.shape != tensor.shape:
                errors.append(f"{key} has the shape {stored.shape}, but needs {tensor.shape}.")
            else:
                tensor.copy_(stored)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def snapshot(value: Tensor) -> Tensor:
    """Hold a value without a gradient that came from state which the same call changes in place.

    A compiled backward pass would compute it anew, from the changed state. It cannot do so through
    an operator that it does not know.
    """
    return torch.ops.shapeloss.snapshot(value) if torch.compiler.is_compiling() else value


torch.library.define("shapeloss::snapshot", "(Tensor value) -> Tensor")
torch.library.impl("shapeloss::snapshot", "default", lambda value: value.clone())
torch.library.register_fake("shapeloss::snapshot", torch.empty_like)
