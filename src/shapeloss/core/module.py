"""The base class of every module in the library."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from shapeloss.core.checks import Problem, ValueChecks, error_for


class CheckedModule(nn.Module):
    """A module that follows its input's device, keeps its precision and reports bad values."""

    _fault: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_fault", torch.zeros(3), persistent=False)

    def check(self) -> None:
        """Raise the `ValueError` behind a NaN result, if bad input caused one since the last check.

        Needed only on an accelerator or under `torch.compile`; otherwise bad input raises at once.
        It waits for the device, so call it once an epoch, or on seeing a NaN.
        """
        records = self._records()
        faults = [record.tolist() for record in records]
        for record in records:
            record.zero_()
        for problem, value, limit in faults:
            if problem:
                raise error_for(Problem(int(problem)), value, limit)

    def _records(self) -> list[Tensor]:
        return [module._fault for module in self.modules() if isinstance(module, CheckedModule)]

    def _begin(self, like: Tensor) -> ValueChecks:
        """Start a call: move to the device of `like`, and open the call's checks."""
        # A loss shares its shape model, which may have followed other input since the last call.
        if any(record.device != like.device for record in self._records()):
            self._move(like.device)
        return ValueChecks(self._fault)

    def _move(self, device: torch.device) -> None:
        if torch.compiler.is_compiling():  # Module.to cannot be traced
            for module in self.modules():
                for name, buffer in list(module.named_buffers(recurse=False)):
                    setattr(module, name, buffer.to(device))
        else:
            with torch.inference_mode(False):  # an inference tensor could never train again
                self.to(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_precision(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            narrowed = converted.is_floating_point() and converted.element_size() < 4
            return tensor.to(converted.device) if narrowed else converted

        return super()._apply(keep_precision, recurse)
