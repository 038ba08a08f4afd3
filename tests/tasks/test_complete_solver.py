import numpy as np
import pytest
import torch

from shapeloss.tasks.complete.hypotheses import list_hypotheses
from shapeloss.tasks.complete.posterior import Posterior, ShapeSpace


@pytest.mark.parametrize("name", ["model_2d", "model_3d"])
def test_the_jacobian_agrees_with_finite_differences(name, request):
    model = request.getfixturevalue(name)
    dims, space, random = model.frame.dims, ShapeSpace(model), torch.Generator().manual_seed(0)
    priors = list_hypotheses(model, model.summary.extents[0], np.eye(dims))
    count, size = priors.centre.shape
    mean = 0.5 * torch.randn(count, size + len(space.modes), generator=random)
    mean[:, dims : size - 1] = 0  # the rotation's derivative is exact only at the prior's mean
    points = model.frame.radius * torch.randn(300, dims, generator=random)

    def evaluate(unknowns):
        return space._log_odds(Posterior(priors, unknowns, unknowns, unknowns), points)

    odds, jacobian = (part[0] for part in evaluate(mean))
    near = odds.abs() < 10  # only these bear on a fit
    for index, step in enumerate(0.05 * torch.eye(mean.shape[1])):
        expected = (evaluate(mean + step)[0] - evaluate(mean - step)[0])[0, near] / 0.1
        # Normals are differences over half a cell, and this model's cells are coarse.
        tolerance = 0.4 if index < size else 1e-3
        assert (jacobian[near, index] - expected).norm() < tolerance * expected.norm(), index
