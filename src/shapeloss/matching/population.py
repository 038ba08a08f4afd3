"""What recent predictions have in common that the model's masks had not.

Partial labels leave a bias, such as a wall that is always too thick. Each prediction is plausible
then, so no match corrects it. But the mean of many is not the model's mean.
"""

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.module import Module
from shapeloss.geometry.pose import Pose
from shapeloss.matching.settings import Teaching
from shapeloss.matching.space import Shape, ShapeSpace


class Population(Module):
    """Follows the matches, and takes their bias out of the next. `scales` are those of the fit.

    Attributes:
        moments: The running mean and mean square, `(2, 1 + K)`, of the matches' log scale and
            coefficients. The log scale counts from the mean of the fit.
        matches: How many matches those have seen.
        growth: By how many radii the taught surfaces move outwards, to keep the predictions' mean
            volume that of the masks.
        bias_share: The share `(1 + K,)` of each running mean that is taken for a bias.
    """

    moments: Tensor
    matches: Tensor
    growth: Tensor
    bias_share: Tensor

    def __init__(self, space: ShapeSpace, scales: np.ndarray, settings: Teaching) -> None:
        super().__init__()
        self.settings, self.dims = settings, space.frame.dims
        self.log_scale = float(np.log(scales).mean())
        by_modes = space.surface_metric()[0].diagonal()[space.pose_size :]
        variances = torch.cat([by_modes.new_tensor([np.log(scales).var()]), by_modes]).float()
        typical = torch.stack([torch.zeros_like(variances), torch.ones_like(variances)])
        self.register_state("bias_share", 1 / (1 + variances / settings.usual_bias**2), saved=False)
        self.register_state("moments", typical)
        self.register_state("matches", torch.zeros((), dtype=torch.long))
        self.register_state("growth", torch.zeros((), dtype=torch.float32))

    def expected_log_scale(self) -> Tensor:
        """Of the next match."""
        return self.log_scale + self.moments[0, 0]

    def remember(self, shape: Shape, usable: Tensor) -> None:
        """Add the matches that are `usable`, `(B,)`."""
        values = torch.cat(
            [shape.pose.scale.log()[:, None] - self.log_scale, shape.coefficients], 1
        )
        usable = usable & values.isfinite().all(1)
        powers = torch.stack([values, values.square()], 1)
        change = torch.where(usable[:, None, None], powers - self.moments, 0).sum(0)
        count = usable.sum()
        self.moments.add_(change / (self.matches.clamp(max=self.settings.memory) + count + 1))
        self.matches.add_(count)

    def regulate(self, volumes: Tensor, usable: Tensor) -> None:
        """Adjust `growth` to the predictions' `volumes` `(B,)`, in typical organs."""
        excess = torch.where(usable, volumes.log() / self.dims - self.log_scale, 0).nan_to_num()
        change = excess.sum() / (2 * self.settings.memory)
        most = self.settings.most_growth * self.bias_share[0]
        self.growth.copy_((self.growth - change).clamp(-most, most))

    def correct(self, shape: Shape) -> Shape:
        """`shape` without the bias."""
        (rotation, translation, scale), (mean, square) = shape.pose, self.moments.unbind()
        gain = (square - mean.square())[1:].clamp(0.1, 10) ** (-self.settings.spread_power / 2)
        bias = self.bias_share * mean
        coefficients = (shape.coefficients - mean[1:]) * gain + (mean - bias)[1:]
        return Shape(Pose(rotation, translation, scale / bias[0].exp()), coefficients)
