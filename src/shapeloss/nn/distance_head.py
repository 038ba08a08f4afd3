"""The second head of Boussaid et al., for a network that has only one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shapeloss._utils.tensors import to_float32
from shapeloss.losses._batch import TwoHeadedOutput
from shapeloss.losses._organs import Models, Organs
from shapeloss.losses._term import DEFAULT_REACH

Convolution = nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d

_PROBE_SIZE = 64  # a U-Net can halve it six times


class WithDistanceHead(nn.Module):
    """Adds a head that regresses signed distances, beside the layer that makes the logits.

    In training mode it returns a `TwoHeadedOutput`; in evaluation mode, what the network does. The
    network is `self.net`, and is trained in place, so `wrapped.net.state_dict()` loads into a bare
    one. Wrap before building the optimiser, compiling or `DistributedDataParallel`.

    Args:
        net: Any network that ends in convolutions.
        model: What `ShapeLoss` is given. It sets the number of maps and their scale. Without it
            they are scaled for an organ a few centimetres across, in millimetres.
        maps: How many there are without a model: one of the whole foreground, or one per class.
        layer: The name of the convolution whose input the head shares. By default one trial run
            finds the last that turns features into as many channels as the logits have.
        example: An input for that run, if the network cannot take zeros of size 64 on each axis.

    Examples:
        >>> net = WithDistanceHead(nn.Sequential(nn.Conv2d(1, 8, 1), nn.ReLU(), nn.Conv2d(8, 2, 1)))
        >>> net(torch.zeros(1, 1, 16, 16)).sdm.shape, net.eval()(torch.zeros(1, 1, 16, 16)).shape
        (torch.Size([1, 1, 16, 16]), torch.Size([1, 2, 16, 16]))
    """

    def __init__(
        self,
        net: nn.Module,
        model: Models | None = None,
        *,
        maps: int = 1,
        layer: str | None = None,
        example: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.units = [DEFAULT_REACH] * maps
        if model is not None:
            organs = Organs(model)
            self.units = organs.per_structure([one.frame.truncation for one in organs.models])
        convolutions = {n: m for n, m in net.named_modules() if isinstance(m, Convolution)}
        self.layer = _find_layer(net, convolutions, example) if layer is None else layer
        if self.layer not in convolutions:
            raise ValueError(
                f"layer must name a convolution, such as {list(convolutions)[-3:]}, not {layer!r}."
            )
        self.net = net
        self.head = _twin(convolutions[self.layer], len(self.units))
        self._tap = _Tap()
        self._hook = convolutions[self.layer].register_forward_pre_hook(self._tap)
        self.training = net.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the network."""
        if not self.training:
            return self.net(*args, **kwargs)
        self._tap.open = True
        try:
            logits = self.net(*args, **kwargs)
        finally:
            features, self._tap.features, self._tap.open = self._tap.features, None, False
        if features is None:
            raise RuntimeError(
                f"The network did not call its layer {self.layer!r}. Pass the layer that makes the "
                "logits, and after unwrap() wrap the network anew."
            )
        maps = to_float32(self.head(features))
        size = _finest(logits).shape[2 - maps.ndim :]
        if maps.shape[2:] != size:
            maps = F.interpolate(maps, size, mode="bilinear" if len(size) == 2 else "trilinear")
        sdm = torch.stack([m * unit for m, unit in zip(maps.unbind(1), self.units, strict=True)], 1)
        return TwoHeadedOutput(logits, sdm)

    def unwrap(self) -> nn.Module:
        """End the training: return the network without the head's hook, to script or pickle it."""
        self._hook.remove()
        return self.net


class _Tap:
    """A hook that catches a layer's input. It does nothing when the bare network is called."""

    def __init__(self) -> None:
        self.open = False
        self.features: Tensor | None = None

    def __call__(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if self.open:
            self.features = inputs[0]


def _finest(logits: Any) -> Tensor:
    if isinstance(logits, (list, tuple)):
        logits = logits[0]
    if not isinstance(logits, Tensor):
        raise TypeError(
            f"The network must return logits, or a list of them, but gave a "
            f"{type(logits).__name__}. Put it in a module that picks them out, and wrap that."
        )
    return logits


def _twin(layer: Convolution, channels: int) -> nn.Module:
    """A fresh convolution with the geometry of `layer`."""
    geometry: dict[str, Any] = {
        name: getattr(layer, name) for name in ("kernel_size", "stride", "padding", "dilation")
    }
    if layer.transposed:
        geometry["output_padding"] = layer.output_padding
    kinds = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
    kind = next(kind for kind in kinds if isinstance(layer, kind))
    weight = layer.weight
    head = kind(layer.in_channels, channels, **geometry, device=weight.device, dtype=weight.dtype)
    assert head.bias is not None
    # Start as background, but inside the band, where the shape features have a gradient.
    nn.init.constant_(head.bias, 0.5)
    with torch.no_grad():
        head.weight.mul_(0.1)
    return head


def _find_layer(net: nn.Module, convolutions: dict[str, Any], example: Tensor | None) -> str:
    """Run the network once. The last convolution is often the wrong one, in name or in time."""
    if not convolutions:
        raise ValueError(
            "The network has no convolution. Return a TwoHeadedOutput from it instead."
        )
    if example is None:
        first = next(iter(convolutions.values()))
        example = first.weight.new_zeros(1, first.in_channels, *[_PROBE_SIZE] * len(first.stride))
    calls: list[tuple[Any, Tensor]] = []
    hooks = [
        layer.register_forward_hook(lambda m, _, out: calls.append((m, out.to("meta"))))
        for layer in convolutions.values()
    ]
    modes = {module: module.training for module in net.modules()}
    try:
        with torch.no_grad():
            output = net.eval()(example)
    except (RuntimeError, ValueError, AssertionError, TypeError) as error:
        raise ValueError(
            f"The network failed on a trial input of shape {tuple(example.shape)}. "
            "Pass example=a batch that it takes, or layer=the name of its output convolution."
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    classes = _finest(output).shape[1]
    names = {layer: name for name, layer in convolutions.items()}
    # Skip residual units on the logits, then prefer the finest output, then the latest.
    fitting = [
        (layer, out)
        for layer, out in reversed(calls)
        if out.shape[1] == classes and (layer.in_channels != classes or max(layer.kernel_size) == 1)
    ]
    if not fitting:
        raise ValueError(f"No convolution turns features into {classes} channels. Pass layer=.")
    return names[max(fitting, key=lambda call: call[1].numel())[0]]
