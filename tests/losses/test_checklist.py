"""What every segmentation loss must do. A new loss joins by one row in `LOSSES`."""

import copy
import functools
import gc
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from stalls import ForbidStalls
from torch._subclasses.fake_tensor import FakeTensorMode

import shapeloss as sl
from shapeloss import fit_shape_model
from shapeloss.losses.amplified import AmplifiedCrossEntropyLoss, AmplifiedMSELoss
from shapeloss.losses.dice_ce import DiceCrossEntropyLoss

SIZE = (24, 32)


@functools.cache
def ellipse_model():
    rows, columns = torch.meshgrid(*(torch.linspace(-1, 1, n) for n in SIZE), indexing="ij")
    shapes = [(0.4, 0.7, 2), (0.5, 0.6, 2), (0.5, 0.7, 3), (0.6, 0.6, 1.5), (0.45, 0.5, 2.5)]
    rows = rows + 0.3 * columns.square() + 0.3 * rows * columns  # so that no two flips tie
    masks = [(rows / a).abs() ** n + (columns / b).abs() ** n < 1 for a, b, n in shapes]
    return fit_shape_model(masks, cells=900, stn_steps=10, progress=False)


def shape_loss(kind=sl.ShapeLoss, **options):
    # An image 20 times as large keeps its organ's size by a finer spacing.
    criterion = kind(copy.deepcopy(ellipse_model()), ramp_steps=0, **options)
    criterion.register_forward_pre_hook(scale_spacing, with_kwargs=True)
    return criterion


def scale_spacing(criterion, inputs, options):
    size = inputs[0].shape[2:] if isinstance(inputs[0], torch.Tensor) else SIZE
    return inputs, {"spacing": (SIZE[0] / size[0], SIZE[1] / size[1])}


# Each makes a fresh criterion for 2D images, and passes on `ignore_index`.
LOSSES = {
    "dice_ce": DiceCrossEntropyLoss,
    "amplified_ce": AmplifiedCrossEntropyLoss,
    "amplified_mse": AmplifiedMSELoss,
    "amplified_ce_paper": AmplifiedCrossEntropyLoss.paper,
    "amplified_mse_with_map": lambda **options: AmplifiedMSELoss([2.0], **options),
    "dice_ce_options": functools.partial(DiceCrossEntropyLoss, batch_dice=True),
    "shape_without_a_model": functools.partial(sl.ShapeLoss, ramp_steps=0),
    "shape": shape_loss,
    "partial": functools.partial(shape_loss, sl.PartialLabelLoss),
    "boundary": sl.BoundaryLoss,
    "hausdorff": sl.HausdorffLoss,
    "surface_ce": sl.SurfaceCrossEntropyLoss,
}

each_channel_count = pytest.mark.parametrize("channels", [1, 2, 3])


@pytest.fixture(params=list(LOSSES))
def make(request):
    return LOSSES[request.param]


def batch(device, channels=2, size=SIZE):
    """Random logits, and labels `(2, *size)` that hold an ellipse."""
    rows, columns = torch.meshgrid(*(torch.linspace(-1, 1, n) for n in size), indexing="ij")
    rows = rows + 0.3 * columns.square() + 0.3 * rows * columns
    inside = torch.stack([(rows / 0.5) ** 2 + ((columns - c) / 0.6) ** 2 < 1 for c in (-0.1, 0.1)])
    labels = inside * (1 + (rows > 0) * (channels > 2))
    return torch.randn(2, channels, *size).to(device).requires_grad_(), labels.to(device)


def value_and_gradient(criterion, logits, target):
    value = criterion(logits, target)
    return value.detach(), torch.autograd.grad(value, logits)[0]


def evaluate_and_check(criterion, logits, target):
    criterion(logits, target)
    criterion.check()


def test_one_channel_takes_the_sigmoid_path(make, device):
    logits = torch.zeros(2, 1, *SIZE, device=device, requires_grad=True)
    value, gradient = value_and_gradient(make(), logits, torch.ones(2, *SIZE, device=device))
    assert value > 0
    assert (gradient < 0).all()


def test_one_and_two_channels_agree(make, device):
    logits, labels = batch(device)
    torch.testing.assert_close(
        make()(logits[:, 1:] - logits[:, :1], labels), make()(logits, labels)
    )


@each_channel_count
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("size", "scale"), [((640, 640), 1.0), (SIZE, 1e4)])
def test_half_precision_gives_the_float32_result(make, device, channels, dtype, size, scale):
    logits, labels = batch(device, channels, size)
    logits = (logits.detach() * scale).to(dtype).requires_grad_()
    with torch.autocast(device.type, dtype=dtype):
        value = make()(logits, labels)
    assert value.dtype == torch.float32
    assert value.isfinite()
    assert torch.autograd.grad(value, logits)[0].isfinite().all()
    torch.testing.assert_close(value, make()(logits.float(), labels))


def test_float64_stays_float64(make, device):
    if device.type == "mps":
        pytest.skip("MPS has no float64")
    logits, labels = batch(device)
    assert make()(logits.double(), labels).dtype == torch.float64


@each_channel_count
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64, torch.float32])
def test_ignored_pixels_count_in_no_term(make, device, channels, dtype):
    if make is LOSSES["partial"]:  # its shape term is there to teach those pixels
        make = functools.partial(make, weight=0)
    logits, labels = batch(device, channels)
    labels[:, :, :12] = 255
    labels = labels.unsqueeze(1).to(dtype)
    value, gradient = value_and_gradient(make(ignore_index=255), logits, labels)
    assert (gradient[..., :12] == 0).all()
    assert gradient[..., 12:].any()
    changed = torch.where(labels == 255, 5 * torch.randn_like(logits), logits)
    torch.testing.assert_close(make(ignore_index=255)(changed, labels), value)


@each_channel_count
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float32])
@pytest.mark.parametrize("bad", [255, 156])  # in uint8, -100 wraps to 156
def test_a_label_out_of_range_is_named(make, device, channels, dtype, bad):
    logits, labels = batch(device, channels)
    labels[0, 0, 0] = bad
    with pytest.raises(ValueError, match=str(bad)):
        evaluate_and_check(make(), logits, labels.unsqueeze(1).to(dtype))


@pytest.mark.parametrize("bad", [1.5, -0.5, torch.nan])
def test_a_probability_out_of_range_is_named(make, device, bad):
    logits, _ = batch(device)
    target = logits.detach().softmax(1)
    target[0, 0, 0, 0] = bad
    with pytest.raises(ValueError, match=str(bad)):
        evaluate_and_check(make(), logits, target)


@each_channel_count
@pytest.mark.parametrize("samples", [2, 0])
def test_nothing_to_learn_from_costs_zero_in_the_graph(make, device, channels, samples):
    logits = torch.randn(samples, channels, *SIZE, device=device, requires_grad=True)
    labels = torch.full((samples, *SIZE), -100, device=device)
    value, gradient = value_and_gradient(make(), logits, labels)
    assert value == 0
    assert (gradient == 0).all()


@pytest.mark.parametrize("label", [0, 1])
def test_an_empty_or_full_mask_is_finite_and_a_wrong_blob_costs(make, device, label):
    labels = torch.full((2, *SIZE), label, device=device)
    right = (12.0 * labels - 6).unsqueeze(1).requires_grad_()
    wrong = right.detach().clone()
    wrong[..., 8:14, 8:14] *= -1
    value, gradient = value_and_gradient(make(), right, labels)
    assert gradient.isfinite().all()
    assert value < make()(wrong, labels)


@pytest.mark.parametrize("channels", [1, 2, 4])
@pytest.mark.parametrize("one_hot", [False, True])
def test_an_absent_class_may_be_barred_by_a_logit_of_minus_infinity(
    make, device, channels, one_hot
):
    logits, labels = batch(device, channels)
    labels = labels * (channels > 2)
    target = (
        F.one_hot(labels, max(channels, 2)).movedim(-1, 1)[:, -channels:] if one_hot else labels
    )
    results = []
    for barred in (-torch.inf, -80):
        logits.data[:, -1] = barred
        results.append(value_and_gradient(make(), logits, target))
    torch.testing.assert_close(*results)


def test_sigmoid_channels_are_regions_that_may_overlap(make, device):
    logits, labels = batch(device, channels=3)
    regions = torch.stack([labels > 0, labels == 2, labels == 1], 1)
    with pytest.raises(ValueError, match="sigmoid=True"):
        evaluate_and_check(make(), logits, regions)
    with pytest.raises(ValueError, match="one channel per region"):
        make(sigmoid=True)(logits, labels)
    criterion, optimizer = make(sigmoid=True), torch.optim.Adam([logits], lr=0.5)
    for _ in range(40):
        optimizer.zero_grad()
        criterion(logits, regions).backward()
        optimizer.step()
    assert ((logits > 0) == regions).float().mean() > 0.99


def test_float_labels_are_rounded(make, device):
    logits, labels = batch(device, channels=3)
    stored = torch.tensor([0.0, 0.988, 2.02], device=device)[labels]
    torch.testing.assert_close(make()(logits, stored), make()(logits, labels))


@each_channel_count
def test_every_layout_of_the_target_agrees(make, device, channels):
    logits, labels = batch(device, channels)
    expected = value_and_gradient(make(), logits, labels)
    dtypes = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.float16, torch.float32]
    targets = [labels.to(dtype) for dtype in dtypes + [torch.bool] * (channels < 3)]
    targets += [target.unsqueeze(1) for target in targets]
    one_hot = F.one_hot(labels).movedim(-1, 1)[:, -channels:]
    for target in [*targets, one_hot, one_hot.bool(), one_hot.float()]:
        torch.testing.assert_close(value_and_gradient(make(), logits, target), expected)


def test_inputs_are_left_unchanged(make, device):
    logits, labels = batch(device, channels=1)
    for target in (labels, labels.float(), labels.float().unsqueeze(1)):
        before = logits.detach().clone(), target.clone()
        make()(logits, target).backward()
        torch.testing.assert_close((logits.detach(), target), before, rtol=0, atol=0)


def test_meta_tensors_give_a_plain_tensor(make, device):
    data = pytest.importorskip("monai.data")
    logits, labels = batch(device)
    value = make()(data.MetaTensor(logits.detach()), data.MetaTensor(labels))
    assert type(value) is torch.Tensor
    torch.testing.assert_close(value, make()(logits, labels))


@pytest.mark.parametrize("shape", [(1, *SIZE), SIZE, (2, 24, 1), (2, 32, 24), (2, 3, *SIZE)])
def test_nothing_broadcasts(make, device, shape):
    with pytest.raises(ValueError, match="shape"):
        make()(batch(device)[0], torch.zeros(shape, device=device))


def test_a_list_of_outputs_points_to_deep_supervision(make, device):
    logits, labels = batch(device)
    with pytest.raises(TypeError, match="DeepSupervision"):
        make()([logits, logits], labels)


@each_channel_count
def test_a_nan_in_the_logits_shows(make, device, channels):
    logits, labels = batch(device, channels)
    logits.data[0, 0, 3, 3] = torch.nan
    assert make()(logits, labels).isnan()


@each_channel_count
def test_compiles_to_one_graph_and_reports_bad_labels_later(make, device, channels):
    torch.compiler.reset()
    logits, labels = batch(device, channels)
    criterion = make()
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        value_and_gradient(compiled, logits, labels), value_and_gradient(make(), logits, labels)
    )
    criterion.check()
    labels[0, 0, 0] = 7
    assert compiled(logits, labels).isnan()
    with pytest.raises(ValueError, match="label 7"):
        criterion.check()


@each_channel_count
def test_follows_its_input_to_a_device_and_never_waits_for_it(make, channels):
    criterion = make()
    with FakeTensorMode(allow_non_fake_inputs=True):
        logits = torch.empty(2, channels, *SIZE, device="meta", requires_grad=True)
        labels = torch.empty(2, *SIZE, dtype=torch.long, device="meta")
        criterion(logits, labels).backward()
        with ForbidStalls():
            criterion(logits, labels).backward()
    assert logits.grad.device.type == "meta"


@each_channel_count
def test_runs_in_deterministic_mode(make, device, channels):
    logits, labels = batch(device, channels)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (value_and_gradient(make(), logits, labels) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_copies_and_checkpoints_continue_alike(make, device):
    logits, labels = batch(device)
    criterion, restored, file = make(), make(), io.BytesIO()
    criterion(logits, labels)
    torch.save(criterion.state_dict(), file)
    file.seek(0)
    restored.load_state_dict(torch.load(file, weights_only=True))
    twins = [copy.deepcopy(criterion), pickle.loads(pickle.dumps(criterion)), restored]
    expected = criterion(logits, labels)
    for twin in twins:
        assert twin(logits, labels) == expected


def test_half_on_the_owner_changes_nothing(make, device):
    logits, labels = batch(device)
    owner = torch.nn.ModuleList([make()]).half()
    assert owner[0](logits, labels) == make()(logits, labels)


def test_trains_after_a_first_call_in_inference_mode(make, device):
    logits, labels = batch(device)
    criterion = make()
    with torch.inference_mode():
        criterion(logits, labels)
    torch.testing.assert_close(
        value_and_gradient(criterion, logits, labels), value_and_gradient(make(), logits, labels)
    )


def test_leaks_no_tensors_without_the_garbage_collector(make, device):
    logits, labels = batch(device)
    criterion = make()

    def live_tensors_after(steps):
        for _ in range(steps):
            criterion(logits, labels).backward()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    gc.disable()
    try:
        assert live_tensors_after(2) == live_tensors_after(20)
    finally:
        gc.enable()


@each_channel_count
def test_descent_recovers_the_labels(make, device, channels):
    logits, labels = batch(device, channels)
    criterion, optimizer = make(), torch.optim.Adam([logits], lr=0.5)
    for _ in range(40):
        optimizer.zero_grad()
        criterion(logits, labels).backward()
        optimizer.step()
    predicted = logits.argmax(1) if channels > 1 else logits[:, 0] > 0
    assert (predicted == labels).float().mean() > 0.99
