import pytest
import torch

from shapeloss._utils.checks import Problem, deferred_check
from shapeloss._utils.module import Module


class Scale(Module):
    def __init__(self):
        super().__init__()
        self.register_state("factor", torch.tensor([1.0001]))

    def forward(self, weights):
        self.move_to(weights)
        weights = weights * deferred_check(weights >= 0, Problem.WEIGHT, weights, self._fault)
        return (weights * self.factor).sum()


def test_on_the_cpu_a_bad_value_raises_at_once():
    with pytest.raises(ValueError, match="one is -2"):
        Scale()(torch.tensor([1.0, -2.0]))


@pytest.mark.parametrize("bad", [-2.0, -torch.inf, torch.nan])
def test_compiled_a_fault_outlasts_good_calls_and_is_raised_once(device, bad):
    torch.compiler.reset()
    module = Scale()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert compiled(torch.tensor([1.0, bad], device=device)).isnan()
    assert compiled(torch.tensor([1.0, 2.0], device=device)).item() == pytest.approx(3.0003)
    with pytest.raises(ValueError, match=f"one is {bad:g}"):
        module.check()
    module.check()


def test_it_can_be_widened_but_not_narrowed():
    assert Scale().half().factor == Scale().bfloat16().factor == torch.tensor(1.0001)
    assert Scale().double().factor.dtype == torch.float64


def test_a_move_in_inference_mode_leaves_ordinary_tensors():
    module = Scale()
    with torch.inference_mode():
        module(torch.ones(2, device="meta"))
    assert module.factor.device.type == "meta"
    assert not module.factor.is_inference()


def test_it_follows_its_input_under_compile():
    torch.compiler.reset()
    module = Scale()
    torch.compile(module, fullgraph=True, backend="aot_eager")(torch.ones(2, device="meta"))
    assert module.factor.device.type == "meta"


def test_its_state_is_saved_and_checked_like_a_buffer_but_is_none():
    module = Scale()
    module.load_state_dict({"factor": torch.tensor([3.0])})
    assert module.state_dict() == {"factor": 3}
    assert not list(module.buffers())
    for state, message in [({}, "Missing"), ({"factor": torch.ones(2)}, "shape")]:
        with pytest.raises(RuntimeError, match=message):
            module.load_state_dict(state)
