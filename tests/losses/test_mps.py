"""Apple's GPUs have every operation that the losses use, by the tables of the installed torch."""

import functools
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu.cases import CASES
from benchmarks.gpu.kernel_checks import OPTIONS, draw
from benchmarks.gpu.scenes import SMALL, kidney_model, scene
from shapeloss.sums import plain

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="MPS had fewer operations")

# A kernel of its own, or one for all devices.
KEYS = ("MPS", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


@functools.cache
def native_functions():
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(path.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {entry["func"].partition("(")[0]: entry for entry in entries}


def runs_on_mps(name):
    entry = native_functions()[name]
    keys = [key.strip() for keys in entry.get("dispatch", {}) for key in keys.split(",")]
    delegate = entry.get("structured_delegate")
    return any(key in KEYS for key in keys) or bool(delegate and runs_on_mps(delegate))


class Operations(TorchDispatchMode):
    """Collects what reaches a device's kernels, also from inside the library's own operators."""

    def __init__(self):
        super().__init__()
        self.names, self.in_float64 = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            if func.namespace == "shapeloss":
                key = torch.DispatchKey.CompositeExplicitAutograd
                return func._op_dk(key, *args, **kwargs)
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result, name = func(*args, **kwargs), func.name().removeprefix("aten::")
        for tensor in tree_leaves((args, result)):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self.names.add(name)
                if tensor.dtype == torch.float64:
                    self.in_float64.add(name)
        return result

    def lacking(self):
        return {name for name in self.names if not runs_on_mps(name)}


@pytest.mark.parametrize("name", CASES)
def test_a_training_call_needs_no_other_operation_and_no_float64(name, dims):
    step, inputs = CASES[name].step(kidney_model(dims)), scene(SMALL[dims]).to("meta")
    with Operations() as operations:
        step(inputs)
    assert (operations.lacking(), operations.in_float64) == (set(), set())


@pytest.mark.parametrize("options", OPTIONS, ids=" ".join)
def test_nor_does_any_option_of_the_sums(options):
    drawn = draw(options, (2, 3, 4, 5, 6), torch.float16)
    inputs = [part.to("meta") if torch.is_tensor(part) else part for part in drawn]
    with Operations() as operations:
        torch.ops.shapeloss.voxel_gradient(*torch.ops.shapeloss.voxel_sums(*inputs), *inputs)
    assert (operations.lacking(), operations.in_float64) == (set(), set())


def test_faults_are_found_in_a_backward_pass_and_inside_an_operator(monkeypatch):
    monkeypatch.setattr(plain, "gradient", lambda inputs, *_: inputs.logits.double().take(index))
    inputs = scene(SMALL[2]).to("meta")
    index = torch.zeros_like(inputs.logits, dtype=torch.long)
    with Operations() as operations:
        CASES["DiceCrossEntropyLoss"].step(kidney_model(2))(inputs)
    assert operations.lacking() == {"take"}
    assert "take" in operations.in_float64
