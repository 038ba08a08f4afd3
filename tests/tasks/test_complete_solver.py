import numpy as np
import pytest
import torch

from shapeloss.tasks.complete.hypotheses import list_hypotheses
from shapeloss.tasks.complete.posterior import MixtureSolver
from shapeloss.tasks.complete.settings import Settings


@pytest.mark.parametrize("name", ["model_2d", "model_3d"])
def test_the_jacobian_agrees_with_finite_differences(name, request):
    model = request.getfixturevalue(name)
    dims, random = model.frame.dims, torch.Generator().manual_seed(0)
    solver = MixtureSolver(model, Settings())
    # Normals are differences over half a cell, which are exact for a plane. The rotation's
    # derivative is exact at the prior's mean.
    cells = np.indices(model.frame.shape).T - (np.array(model.frame.shape) - 1) / 2
    plane = (cells * model.frame.step @ [0.6, -0.5, 0.7][:dims]).T + 3
    solver.mean = torch.as_tensor(plane).float()[None]
    priors = list_hypotheses(model, model.summary.extents[0], np.eye(dims), rare=0.01)
    count, size = priors.centre.shape
    unknowns = torch.zeros(count, size + len(solver.modes))
    unknowns[:, :dims], unknowns[:, size - 1] = 0.3, 2.0
    points = model.frame.radius * (torch.rand(100, dims, generator=random) - 0.5)

    jacobian = solver.log_odds(priors, unknowns, points)[1][0]
    for index, step in enumerate(0.05 * torch.eye(unknowns.shape[1])):
        above, below = (solver.log_odds(priors, unknowns + s, points)[0][0] for s in (step, -step))
        expected = (above - below) / 0.1
        assert (jacobian[:, index] - expected).norm() < 0.01 * expected.norm(), index
