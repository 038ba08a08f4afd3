"""What recent predictions have in common that the model's masks had not.

Partial labels leave a bias, such as a wall that is always too thick. Each prediction is plausible
then, so no match corrects it. But the mean of many is not the model's mean.
"""

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.module import Module
from shapeloss.geometry.pose import Pose
from shapeloss.matching.teaching.coarse_model import CoarseModel, Shape

# The running moments remember about this many samples: few enough to follow a learning network.
_MEMORY = 100
# Where organs differ by far more than this many radii, so do two groups of patients. A shift of the
# mean is then more likely to be true than a bias, and little of it is removed.
_USUAL_BIAS = 0.15
# Taught by its own matches, a network drifts towards the mean shape. So the spread is restored
# too, but only by this power, since an uncertain prediction should vary less than the truth.
_SPREAD_POWER = 0.5
# Averaged and interpolated distance maps are thinner than real organs, which cost hippocampi an
# eighth of their volume. The surface grows at this rate per sample, by up to this many radii.
_GROWTH_RATE, _MOST_GROWTH = 0.005, 0.03


class Population(Module):
    """Follows the matches, and takes their bias out of the next. `scales` are those of the fit.

    Attributes:
        moments: The running mean and mean square, `(2, 1 + K)`, of the matches' log scale and
            coefficients. The log scale counts from the mean of the fit.
        matches: How many matches those have seen.
        growth: By how many radii the taught surfaces move outwards, to keep the predictions' mean
            volume that of the masks.
        trust: The share `(1 + K,)` of each running mean that is taken for a bias.
    """

    moments: Tensor
    matches: Tensor
    growth: Tensor
    trust: Tensor

    def __init__(self, model: CoarseModel, scales: np.ndarray) -> None:
        super().__init__()
        self.log_scale = float(np.log(scales).mean())
        by_modes = model.metric()[0].diagonal()[model.pose_size :]
        variances = torch.cat([by_modes.new_tensor([np.log(scales).var()]), by_modes]).float()
        typical = torch.stack([torch.zeros_like(variances), torch.ones_like(variances)])
        self.register_state("trust", 1 / (1 + variances / _USUAL_BIAS**2), saved=False)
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
        self.moments.add_(change / (self.matches.clamp(max=_MEMORY) + count + 1))
        self.matches.add_(count)

    def regulate(self, scales: Tensor, usable: Tensor) -> None:
        """Adjust `growth` to the predictions' `scales` `(B,)`, as their volumes give them."""
        excess = torch.where(usable, scales.log() - self.log_scale, 0).nan_to_num().clamp(-0.2, 0.2)
        most = _MOST_GROWTH * self.trust[0]
        self.growth.copy_((self.growth - _GROWTH_RATE * excess.sum()).clamp(-most, most))

    def correct(self, shape: Shape) -> Shape:
        """`shape` without the bias."""
        (rotation, translation, scale), (mean, square) = shape.pose, self.moments.unbind()
        gain = (square - mean.square())[1:].clamp(0.1, 10) ** (-_SPREAD_POWER / 2)
        bias = self.trust * mean
        coefficients = (shape.coefficients - mean[1:]) * gain + (mean - bias)[1:]
        return Shape(Pose(rotation, translation, scale / bias[0].exp()), coefficients)
