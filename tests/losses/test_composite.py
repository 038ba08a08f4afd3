"""`CompositeLoss`: the sum, what its terms share, its logs and its options."""

import math

import pytest
import torch
import torch.nn.functional as F
from phantoms import SPACING, distances, fit_kidneys, kidney_masks
from torch.utils._python_dispatch import TorchDispatchMode

import shapeloss as sl
from shapeloss.losses.shape import DEFAULT_WEIGHTS


class CountOperations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, logits, labels):
        return self.gain * logits.square().mean()


@pytest.fixture
def batch(device):
    odds = -0.3 * distances(kidney_masks(2, [101, 103], device))
    return torch.cat([-odds, odds], 1), kidney_masks(2, [100, 102], device)[:, 0].long()


def test_it_is_the_base_plus_the_ramped_and_weighted_terms(batch):
    terms = {"boundary": sl.BoundaryLoss(), "ce": F.cross_entropy, "own": Scaled()}
    criterion = sl.CompositeLoss(
        terms, weights={"boundary": 0.5, "ce": 3}, base=sl.DiceCrossEntropyLoss(), ramp_steps=4
    )
    base, (boundary, ce, own) = criterion.base(*batch), (t(*batch) for t in terms.values())
    for share in (0.25, 0.5):
        torch.testing.assert_close(criterion(*batch), base + share * (boundary / 2 + 3 * ce + own))
    total = base + boundary / 2 + 3 * ce + own
    logged = {"total": total, "base": base, "boundary": boundary, "ce": ce, "own": own}
    torch.testing.assert_close(criterion.terms, logged)
    assert list(criterion.parameters()) == [terms["own"].gain]


def test_calibration_divides_each_term_by_its_size(batch):
    terms = {"boundary": sl.BoundaryLoss(), "hausdorff": sl.HausdorffLoss()}
    criterion = sl.CompositeLoss(terms, weights={"hausdorff": 0.1}, calibration="running")
    sizes = [term(*batch).item() + 1e-4 for term in terms.values()]
    expected = 1 + math.log(sizes[0]) + 0.1 * (1 + math.log(sizes[1]))
    assert criterion(*batch).item() == pytest.approx(expected, abs=5e-3)


def test_the_terms_share_one_reading_one_pass_and_one_distance_map(model_2d, batch):
    terms = {
        "voxels": sl.SurfaceCrossEntropyLoss(model_2d),
        "pose": sl.MomentPoseLoss(model_2d),
        "boundary": sl.BoundaryLoss(),
        "hausdorff": sl.HausdorffLoss(),
    }
    criterion = sl.CompositeLoss(terms, base=sl.DiceCrossEntropyLoss()).to(batch[0].device)
    with CountOperations() as counter:
        criterion(batch[0].requires_grad_(), batch[1]).backward()
    assert counter.names.count("voxel_sums") == counter.names.count("voxel_gradient") == 1
    # The labels' surfaces, the target's SDM and the prediction's.
    assert counter.names.count("distance_map") == 3
    for name, term in terms.items():
        alone = term(*batch, spacing=SPACING[2])
        torch.testing.assert_close(criterion.terms_by_group[name], alone)


def test_terms_that_cannot_share_a_pass_are_still_right(batch):
    terms = {
        "voxels": sl.SurfaceCrossEntropyLoss(),
        "ce": sl.AmplifiedCrossEntropyLoss(label_smoothing=0.2),
        "mse": sl.AmplifiedMSELoss(),
        "dice": sl.DiceCrossEntropyLoss(label_smoothing=0.1),
        "moments": sl.MomentPoseLoss(),
    }
    for first in range(len(terms)):
        criterion = sl.CompositeLoss(dict([*terms.items()][first:] + [*terms.items()][:first]))
        criterion(*batch)
        for name, term in terms.items():
            torch.testing.assert_close(criterion.terms_by_group[name], term(*batch))


def operations(criterion, classes):
    logits = torch.empty(2, classes, 48, 48, 48, device="meta", requires_grad=True)
    labels, criterion = (
        torch.empty(2, 48, 48, 48, dtype=torch.long, device="meta"),
        criterion.to("meta"),
    )
    with CountOperations() as counter:
        criterion(logits, labels).backward()
    return counter.names


def test_the_operations_do_not_grow_with_the_classes():
    assert len(operations(sl.ShapeLoss(), 3)) == len(operations(sl.ShapeLoss(), 118))


def test_only_the_stns_own_layers_grow_with_the_models():
    model = fit_kidneys(3, 6, pose="moments", modes=2, cells=2000)
    few, many = (operations(sl.ShapeLoss(dict.fromkeys(range(1, n), model)), 14) for n in (3, 14))
    assert len(few) == len(many)
    assert many.count("voxel_sums") == many.count("voxel_gradient") == 1


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("align", ["own", "target"])
def test_an_accelerators_route_gives_the_cpus_result(model_2d, heads, align, monkeypatch):
    # Models of unlike grids and terms, on an organ, a pair, and a union of two labels.
    models = {1: model_2d, 2: fit_kidneys(2, 6, pose="none", modes=2, cells=700), (2, 3): model_2d}
    masks = kidney_masks(2, range(100, 104), scale=1).long()
    labels = torch.cat([masks[:2] * 3, masks[2:], masks[:2], masks[2:] * 0], 2)
    labels[0, :, :33] //= 3
    labels[1, :, :33] = labels[1, :, :33].clamp(max=2)
    logits, sdm = torch.randn(2, 4, *labels.shape[2:]), torch.randn(2, 3, *labels.shape[2:])
    inputs = [logits.requires_grad_(), sdm.requires_grad_()][:heads]

    def step():
        criterion = sl.ShapeLoss(models, ramp_steps=0, align=align)
        value = criterion(logits if heads == 1 else sl.TwoHeadedOutput(*inputs), labels)
        return criterion.terms, criterion.coverage(), torch.autograd.grad(value, inputs)

    expected = step()
    assert min(expected[0]["1/mode_5"], expected[0]["2+3/mode_5"], expected[0]["voxels"]) > 0
    for module in ("_views", "_target", "_batch"):
        monkeypatch.setattr(f"shapeloss.losses.{module}.is_readable", lambda _: False)
    torch.testing.assert_close(step(), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("with_model", [False, True])
def test_the_preset_is_this_composite(model_2d, batch, with_model):
    model = model_2d if with_model else None
    terms = {"voxels": sl.SurfaceCrossEntropyLoss(model), "moments": sl.MomentPoseLoss()}
    for name, norm in [("pose", "l1"), ("modes", "l2")] * with_model:
        terms[name] = sl.ShapeFeatureLoss(model, features=[name], align="target", norm=norm)
    weights = {name: DEFAULT_WEIGHTS[name] for name in terms}
    options = {"base": sl.DiceCrossEntropyLoss(), "calibration": "running", "ramp_steps": 200}
    composite = sl.CompositeLoss(terms, weights=weights, **options)
    expected = composite(*batch), composite.terms
    for preset in (sl.ShapeLoss(model), sl.ShapeLoss(model, weights=weights)):
        torch.testing.assert_close((preset(*batch), preset.terms), expected)
        assert min(preset.terms.values()) > 0  # none is idle


def test_the_logs_come_by_value_and_by_group(model_2d, batch):
    criterion = sl.ShapeLoss({1: model_2d, 2: model_2d})
    criterion(F.pad(batch[0], [0, 0, 0, 0, 0, 1]), batch[1] * batch[1].new([[[1]], [[2]]]))
    groups, terms = criterion.terms_by_group, criterion.terms
    assert list(groups) == ["total", "base", "voxels", "moments", "pose", "modes"]
    poses = [terms[f"{label}/{n}"] for label in (1, 2) for n in sl.MomentPoseLoss(model_2d).names]
    torch.testing.assert_close(groups["pose"], torch.stack(poses).mean())
    assert min(poses) > 0


def test_equal_names_are_told_apart_and_composites_nest(model_2d, batch):
    inner = sl.CompositeLoss(
        {norm: sl.MomentPoseLoss(model_2d, norm=norm) for norm in ("l1", "l2")}
    )
    outer = sl.CompositeLoss({"inner": inner}, weights={"inner": 2})
    torch.testing.assert_close(outer(*batch), 2 * inner(*batch))
    assert inner.terms["l1/scale"] > inner.terms["l2/scale"] > 0


def test_a_subclass_shares_the_batch_and_may_skip_samples(batch):
    class Depth(sl.SegmentationLoss):
        names, reach = ("{}_inside", "{}_outside"), 5

        def compute(self, batch):
            sdm = batch.distances(batch.classes, 5).flatten(1)
            values = torch.stack([-sdm.amin(1), sdm.amax(1)], 1)
            return sl.Measured(values, values[:, :1] > 0)

    batch[1][1] = 0
    criterion = sl.CompositeLoss({"depth": Depth()})
    assert criterion(*batch) == criterion.terms["depth_inside"] == Depth()(*batch) == 5


def test_an_option_set_on_one_term_holds_for_all(batch):
    logits, labels = batch
    labels[:, :9] = 255
    options = {"ignore_index": 255, "spacing": (1, 3)}
    criterion = sl.CompositeLoss({"a": sl.BoundaryLoss(**options), "b": sl.HausdorffLoss()})
    criterion(logits, labels)
    torch.testing.assert_close(criterion.terms["b"], sl.HausdorffLoss(**options)(logits, labels))
    with pytest.raises(ValueError, match="one ignore_index"):
        sl.CompositeLoss({"a": sl.BoundaryLoss(**options)}, ignore_index=9)


def test_another_loss_runs_under_the_callers_autocast(batch, device):
    seen = []

    def term(logits, labels):
        seen.append(torch.is_autocast_enabled(device.type))
        return logits.mean()

    with torch.autocast(device.type, torch.bfloat16):
        assert sl.CompositeLoss({"a": term}, base=term)(*batch).dtype == torch.float32
    assert seen == [True, True]


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ({}, {}, "at least one"),
        ([F.cross_entropy], {}, "map"),
        ({"total": F.cross_entropy}, {}, "other than"),
        ({"a": F.cross_entropy}, {"weights": {"b": 1}}, "'b'"),
        ({"a": F.cross_entropy}, {"weights": {"a": math.nan}}, "finite"),
    ],
)
def test_bad_arguments_are_named(terms, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sl.CompositeLoss(terms, **options)


def test_what_cannot_be_summed_or_supervised_deeply_is_named(batch):
    for term in (torch.nn.CrossEntropyLoss, sl.AmplifiedMSELoss):
        with pytest.raises(ValueError, match="scalar"):
            sl.CompositeLoss({"a": term(reduction="none")})(*batch)
    with pytest.raises(ValueError, match="base="):
        sl.DeepSupervision(sl.CompositeLoss({"a": F.cross_entropy}))([batch[0]] * 2, batch[1])


@pytest.mark.parametrize("by_call", [False, True])
def test_coarse_outputs_have_their_own_spacing(batch, by_call):
    (logits, labels), given = batch, {"spacing": (2, 3)}
    coarse = logits[..., ::2, ::4], labels[..., ::2, ::4]
    criterion = sl.DeepSupervision(sl.BoundaryLoss(**({} if by_call else given)), [0, 1])
    value = criterion([logits, coarse[0]], [labels, coarse[1]], **(given if by_call else {}))
    torch.testing.assert_close(value, sl.BoundaryLoss(spacing=(4, 12))(*coarse))


def test_a_shape_loss_as_the_base_advances_once_and_logs_plainly(model_2d, batch):
    inner, totals = sl.ShapeLoss(model_2d, ramp_steps=5), []
    outer = sl.CompositeLoss({"boundary": sl.BoundaryLoss()}, base=inner)
    for _ in range(2):
        sl.DeepSupervision(outer)([batch[0], batch[0][..., ::2, ::2]], batch[1])
        totals.append(outer.terms["total"])
    assert (inner.steps, inner.coverage()["whole"]) == (2, 1)
    assert totals[0] == totals[1] == inner.terms["total"] + outer.terms["boundary"]
    with pytest.raises(ValueError, match="only once"):
        sl.CompositeLoss({"shape": inner}, calibration="running")


def test_a_base_keeps_its_own_forward_and_its_own_ignore_index(model_2d, batch):
    class Tenfold(sl.DiceCrossEntropyLoss):
        def forward(self, logits, target):
            return 10 * super().forward(logits, target)

    for base in (Tenfold(), sl.AmplifiedCrossEntropyLoss(ignore_index=0)):
        criterion = sl.ShapeLoss(model_2d, base=base)
        criterion(*batch)
        torch.testing.assert_close(criterion.terms["base"], base(*batch))
        assert criterion.coverage()["whole"] == 1


def test_values_that_do_not_match_the_names_are_refused(batch):
    class Flat(sl.SegmentationLoss):
        def compute(self, batch):
            return sl.Measured(batch.logits.flatten(1).mean(1))

    with pytest.raises(ValueError, match=r"Flat.compute must give.*\(2, 1\)"):
        Flat()(*batch)


def test_compute_may_return_a_plain_tensor(batch):
    class Mean(sl.SegmentationLoss):
        def compute(self, batch):
            return batch.logits.square().mean()

    assert Mean()(*batch) == sl.CompositeLoss({"a": Mean()})(*batch) == batch[0].square().mean()


class Cooled:
    def forward(self, logits, labels):
        return 3 * super().forward(logits / 2, labels)


@pytest.mark.parametrize("kind", [sl.BoundaryLoss, sl.MomentPoseLoss])
def test_a_mixins_forward_is_called_and_gets_the_composites_options(batch, kind):
    logits, labels = batch[0].requires_grad_(), batch[1]
    term = type("Term", (Cooled, kind), {})()
    values = [
        sl.CompositeLoss({"a": term}, spacing=(2, 5))(logits, labels),
        3 * kind(spacing=(2, 5))(logits / 2, labels),
    ]
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in values))


@pytest.mark.parametrize("kind", [sl.BoundaryLoss, sl.MomentPoseLoss])
def test_a_terms_hooks_are_called(batch, kind):
    term, seen = kind(), []
    criterion, alone = sl.CompositeLoss({"a": term}), term(*batch)
    term.register_forward_hook(lambda _, inputs, value: seen.append((inputs, value)))
    torch.testing.assert_close(criterion(*batch), alone)
    torch.testing.assert_close(seen, [(batch, alone)])
    term.register_forward_hook(lambda _, inputs, value: value + 2)
    torch.testing.assert_close(criterion(*batch), alone + 2)


def test_a_base_with_its_own_ignore_index_still_gets_the_spacing_and_the_sigmoid(batch):
    logits, target = batch[0], torch.stack([batch[1], batch[1].roll(9, 2)], 1).float()
    options = {"spacing": (3, 3), "sigmoid": True}
    base = sl.HausdorffLoss(ignore_index=255)
    criterion = sl.CompositeLoss({"a": sl.BoundaryLoss()}, base=base, **options)
    criterion(logits, target)
    torch.testing.assert_close(criterion.terms["base"], sl.HausdorffLoss(**options)(logits, target))


def test_repr_shows_the_options_that_were_set(model_2d):
    assert repr(sl.DiceCrossEntropyLoss()) == "DiceCrossEntropyLoss()"
    assert repr(sl.AmplifiedMSELoss()) == "AmplifiedMSELoss()"
    assert repr(sl.HausdorffLoss(alpha=1, sigmoid=True)) == "HausdorffLoss(alpha=1, sigmoid=True)"
    text = repr(sl.AmplifiedMSELoss([1, 2], peak=2, ignore_index=9))
    assert text == "AmplifiedMSELoss(weight_map=<tensor of shape (2,)>, peak=2.0, ignore_index=9)"
    text = repr(sl.ShapeLoss.paper({2: model_2d}, ramp_steps=7))
    for part in ("2: 2D, 6 modes", "ramp_steps=7", "calibration='learnable'", "'pose': 0.02"):
        assert part in text


def test_terms_whose_models_differ_in_spacing_need_one(model_2d, batch):
    other = fit_kidneys(2, 5, pose="moments", modes=2, cells=500, spacing=(3, 3))
    criterion = sl.CompositeLoss(
        {"a": sl.MomentPoseLoss(model_2d), "b": sl.SurfaceCrossEntropyLoss(other)}
    )
    with pytest.raises(ValueError, match="different spacings"):
        criterion(*batch)
    assert criterion(*batch, spacing=SPACING[2]) > 0


@pytest.mark.parametrize("kind", [sl.AmplifiedMSELoss, sl.DiceCrossEntropyLoss, sl.BoundaryLoss])
def test_a_batch_without_labels_leaves_the_calibration_alone(batch, kind):
    criterion = sl.CompositeLoss({"a": kind()}, calibration="running")
    criterion(*batch)
    before = criterion.term_weights
    assert criterion(batch[0], torch.full_like(batch[1], -100)) == 0
    assert criterion.term_weights == before


def test_a_term_on_some_of_the_regions_masks_by_those(device):
    target = torch.ones(1, 3, 1, 4, device=device)
    target[0, 0, 0, 0] = target[0, 2, 0, 1:3] = -100
    batch, two = sl.Batch(torch.zeros_like(target), target, sigmoid=True), ((1,), (2,))
    values = torch.arange(8.0, device=device).view(1, 2, 1, 4)
    assert batch.mean(values, two) == 28 / 7
    assert batch.mean(values) == (3 + 7) / 2
    assert batch.mask(values[:, :1]).flatten().tolist() == [0, 0, 0, 3]
