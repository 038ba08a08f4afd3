"""Supervised training of the spatial transformer (Boussaid et al., section 2.2)."""

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from shapeloss.geometry.pose import (
    Pose,
    parameter_names,
    pose_difference,
    pose_from_parameters,
    shifted_by,
)
from shapeloss.geometry.sampling import centred_positions, per_sample
from shapeloss.shape_model.alignment import SpatialTransformer
from shapeloss.shape_model.frame import Frame
from shapeloss.shape_model.pose_network import PoseNetwork

# With these, 800 steps take seconds on a CPU, and longer runs do not steady the pose further.
_BATCH = 16
# At three times this rate, the training diverged on hippocampi.
_LEARNING_RATE = 3e-3
# Standard deviations, at their widest, of the poses that the network learns to undo.
_TRANSLATION, _ROTATION, _LOG_SCALE = 0.15, 0.25, 0.08


def train_transformer(
    transformer: SpatialTransformer, registered: Tensor, steps: int, seed: int, progress: bool
) -> None:
    """Give `transformer` a frozen network that undoes random poses of the `registered` maps.

    A network that has not learnt this is silenced, which leaves the pose to the moments.
    """
    frame, generator = transformer.frame, torch.Generator().manual_seed(seed)
    network = PoseNetwork(frame.coarse_grid.shape, generator).to(transformer.reference)
    transformer.network = network
    optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE)
    for step in tqdm(range(steps), "Training the STN", leave=False, disable=not progress):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(
            10 * (step + 1) / steps, 1 - step / steps
        )
        clean = _blend(registered, generator)
        start = _random_poses(frame, generator, clean)
        seen = _damage(clean, frame, generator)
        pose = start.compose(transformer.correction(seen, frame.step, start))

        aligned = frame.align(clean, frame.step, pose, frame.coarse_grid)
        wanted = frame.coarsen(clean).clamp(-frame.truncation, frame.truncation)
        map_loss = F.mse_loss(aligned, wanted) / frame.radius**2
        optimizer.zero_grad()
        (_pose_error(pose, frame) + map_loss).backward()
        # Damaged maps give the odd large gradient, which would undo what the rest taught.
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.05)
        optimizer.step()
    network.freeze()
    if not _improves_poses(transformer, registered, generator):
        for weight in network.buffers():
            weight.zero_()


def _improves_poses(
    transformer: SpatialTransformer, registered: Tensor, generator: torch.Generator
) -> bool:
    frame, maps = transformer.frame, _blend(registered, generator)
    start = _random_poses(frame, generator, maps)
    pose = start.compose(transformer.correction(maps, frame.step, start))
    return bool(_pose_error(pose, frame) < _pose_error(start, frame))


def _pose_error(pose: Pose, frame: Frame) -> Tensor:
    """The mean squared departure from the identity."""
    unmoved = shifted_by(torch.zeros_like(pose.translation))
    return pose_difference(pose, unmoved, frame.radius).square().mean()


def _blend(registered: Tensor, generator: torch.Generator) -> Tensor:
    """New shapes between the given ones. Registration is linear, so they are registered too."""
    first, second = torch.randint(len(registered), (2, _BATCH), generator=generator)
    share = (torch.rand(_BATCH, generator=generator) * 0.6 - 0.2).to(registered)
    return registered[first].lerp(registered[second], per_sample(share, registered))


def _random_poses(frame: Frame, generator: torch.Generator, like: Tensor) -> Pose:
    angles = len(parameter_names(frame.dims)) - frame.dims - 1
    spread = torch.tensor([_TRANSLATION] * frame.dims + [_ROTATION] * angles + [_LOG_SCALE])
    # Small poses matter as much as large ones: the second pass sees nothing else.
    size = torch.rand(_BATCH, 1, generator=generator)
    parameters = torch.randn(_BATCH, len(spread), generator=generator) * spread * size
    return pose_from_parameters(parameters.to(like), frame.radius)


def _damage(maps: Tensor, frame: Frame, generator: torch.Generator) -> Tensor:
    """Add a ball to a quarter of the maps and bite one out of another, as networks do."""
    count = _BATCH // 4
    uniform = torch.rand(frame.dims + 1, 2 * count, generator=generator).to(maps)
    squared = maps.new_zeros(2 * count)
    for size, place in zip(frame.shape, uniform, strict=False):
        squared = squared.unsqueeze(-1)
        centre = per_sample((place - 0.5) * 0.8 * size, squared)
        squared = squared + (centred_positions(size, maps) - centre).square()
    distance = squared.sqrt().unsqueeze(1) * frame.step
    ball = distance - per_sample(frame.radius * (0.2 + 0.4 * uniform[-1]), distance)
    added = torch.minimum(maps[:count], ball[:count])
    bitten = torch.maximum(maps[count : 2 * count], -ball[count:])
    return torch.cat([added, bitten, maps[2 * count :]])
