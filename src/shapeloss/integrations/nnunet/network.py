"""A second head for nnU-Net's network, which nnU-Net's own code does not notice."""

from typing import Any

from torch import nn

from shapeloss.losses._organs import Models
from shapeloss.nn.distance_head import WithDistanceHead


class TwoHeadedUNet(WithDistanceHead):
    """Its `state_dict` is the plain network's, so the head must be saved apart.

    Prediction then needs neither the head nor the models that set its size, and can average folds
    that model different labels. Pretrained weights pass to and from a stock training.
    """

    def __init__(self, net: Any, models: Models) -> None:
        layers = getattr(getattr(net, "decoder", None), "seg_layers", None)
        if layers is None:
            raise ValueError(
                f"The second head goes beside decoder.seg_layers, which {type(net).__name__} "
                "lacks. Use one of nnU-Net's U-Nets, or nnUNetTrainerShapeLoss."
            )
        super().__init__(net, models, layer=f"decoder.seg_layers.{len(layers) - 1}")

    @property
    def decoder(self) -> nn.Module:
        """Where nnU-Net turns deep supervision on and off."""
        return self.net.get_submodule("decoder")

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        """The network's weights, without the head's."""
        return self.net.state_dict(*arguments, **options)

    def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
        """Load the network's weights, and leave the head's."""
        return self.net.load_state_dict(*arguments, **options)
