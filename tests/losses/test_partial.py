import numpy as np
import pytest
import torch
import torch.nn.functional as F
from acorns import acorn_model, acorns, clicked, mean_dice
from phantoms import SPACING, dice, kidney_masks

import shapeloss as sl
from shapeloss.demo.unet import UNet
from shapeloss.matching.settings import Teaching
from shapeloss.matching.teacher import Teacher


def one_hot(labels, classes=4):
    """`(B, classes, *S)`, and all zero where unlabelled."""
    return torch.stack([labels == label for label in range(classes)], 1).float()


def lesson(model, predicted, labels, *, spacing=(1.0, 1.0), instances=1, calls=0):
    """The taught label map, -1 where none holds. The network's log-odds are a modest ±1.5."""
    teacher, classes = Teacher(model, instances, Teaching()), model.basis.shape[0] + 1
    odds, truth = 3 * one_hot(predicted, classes)[:, 1:] - 1.5, one_hot(labels, classes)[:, 1:]
    steps = torch.tensor(spacing).expand(len(labels), -1)
    for call in range(calls + 1):
        masks, holds, _ = teacher(odds, truth, labels[:, None] >= 0, steps, call < calls)
    taught = torch.cat([1 - masks.sum(1, keepdim=True), masks], 1).argmax(1)
    return taught.masked_fill(~holds[:, 0], -1)


def gradient(criterion, logits, labels):
    logits = logits.clone().requires_grad_()
    return torch.autograd.grad(criterion(logits, labels), logits)[0]


def test_without_its_weight_it_is_each_samples_cross_entropy():
    labels = torch.cat([clicked(acorns([100])), acorns([101])])
    logits = torch.randn(2, 4, *labels.shape[1:])
    each = [F.cross_entropy(logits[n, None], labels[n, None]) for n in range(2)]
    value = sl.PartialLabelLoss(acorn_model(), weight=0, ramp_steps=0)(logits, labels)
    torch.testing.assert_close(value, sum(each) / 2)


def test_dense_labels_are_their_own_lesson():
    labels, model = acorns([100, 101]), acorn_model()
    logits = torch.randn(2, 4, *labels.shape[1:])
    organs_per_image = labels[0].numel() / (np.pi * model.frame.radius**2)
    expected = F.cross_entropy(logits, labels) * (1 + 3 * organs_per_image)
    value = sl.PartialLabelLoss(model, weight=3, ramp_steps=0)(logits, labels)
    torch.testing.assert_close(value, expected)


@pytest.mark.parametrize("degrees", [0, 70, 160])
@pytest.mark.parametrize(("scale", "mirror"), [(1.0, False), (0.75, True), (1.3, True)])
def test_a_blob_goes_and_a_hole_fills_in_any_pose(degrees, scale, mirror):
    truth = acorns(range(100, 104), degrees=degrees, scale=scale, size=(64, 64))
    truth = truth.flip(2) if mirror else truth
    predicted = truth.clone()
    predicted[:, 1:6, 1:6], predicted[:, 30:34, 30:34] = 2, 0
    taught = lesson(acorn_model(), predicted, clicked(truth, 1))
    assert mean_dice(taught, truth) > 0.82
    assert (taught[:, 1:6, 1:6] == 0).all()
    assert (taught[:, 30:34, 30:34] > 0).float().mean() > 0.8


def test_a_bias_that_all_predictions_share_is_removed():
    truth, predicted = (acorns(range(100, 116), scale=s, size=(64, 64)) for s in (1, 1.15))
    labels = clicked(truth, 1)
    at_first, later = (lesson(acorn_model(), predicted, labels, calls=n) for n in (0, 3))
    assert (later >= 0).all()
    assert (at_first > 0).sum() > 1.2 * (truth > 0).sum()
    assert abs((later > 0).sum() / (truth > 0).sum() - 1) < 0.08


def test_clicks_move_the_whole_shape():
    truth = acorns(range(100, 108))
    predicted = truth.roll(3, 2)
    taught = lesson(acorn_model(), predicted, clicked(truth, 2))
    assert mean_dice(taught, truth) > mean_dice(predicted, truth) + 0.1


def test_one_slice_cuts_a_cylinder_down_to_an_organ(model_3d):
    masks = kidney_masks(3, range(100, 104))[:, 0].long()
    labels = torch.full_like(masks, -100)
    labels[:, :, 16] = masks[:, :, 16]
    predicted = masks.clone()
    predicted[:, 17:21, :, 13:16] = 1
    taught = lesson(model_3d, predicted, labels, spacing=SPACING[3])
    taught = torch.where(taught < 0, predicted, taught)
    assert dice(taught > 0, masks > 0).mean() > dice(predicted > 0, masks > 0).mean() + 0.03


@pytest.mark.parametrize(("instances", "both_clicked"), [(2, True), (2, False), (1, True)])
def test_a_second_organ_that_is_expected_or_labelled_is_not_taught_as_background(
    model_2d, instances, both_clicked
):
    organs = [kidney_masks(2, [seed])[:, 0].long() for seed in (100, 101)]
    labels = [clicked(organ) for organ in organs]
    if not both_clicked:
        labels[1][:] = -100
    pair = torch.cat(organs, 2)
    taught = lesson(model_2d, pair, torch.cat(labels, 2), spacing=SPACING[2], instances=instances)
    assert (taught[pair > 0] == 0).float().mean() < 0.1
    if instances == 2 and both_clicked:
        assert dice(taught > 0, pair > 0) > 0.85
        assert (taught >= 0).all()


def test_labels_on_two_organs_in_some_images_protect_the_unlabelled_one_in_others(model_2d):
    organs = [kidney_masks(2, range(start, start + 8))[:, 0].long() for start in (100, 110)]
    pairs, labels = torch.cat(organs, 2), torch.cat([clicked(organ) for organ in organs], 2)
    one_each = labels.clone()
    one_each[:, :, organs[0].shape[2] :] = -100
    some_with_two = torch.cat([labels[:2], one_each[2:]])
    erased = []
    for given in (one_each, some_with_two):
        taught = lesson(model_2d, pairs, given, spacing=SPACING[2], calls=8)[2:]
        first, second = taught.chunk(2, 2)
        assert dice(first > 0, organs[0][2:] > 0).mean() > 0.85
        erased.append((second[organs[1][2:] > 0] == 0).float().mean())
    assert erased[0] > 0.9, "with no sign of a second organ, it is a false positive"
    assert erased[1] < 0.1


def side_by_side(seeds):
    """Two small kidneys, with a gap of about their width, and one label in the middle of each."""
    organs = [kidney_masks(2, [seed], max_shift=0)[:, 0, :, 10:46].long() for seed in seeds]
    pair = torch.cat(organs, 2)
    labels = torch.full_like(pair, -100)
    for index, organ in enumerate(organs):
        _, row, column = organ.nonzero().median(0).values
        labels[0, row, column + 36 * index] = 1
    return pair, labels


@pytest.mark.parametrize("seed", [100, 102, 104])
def test_two_organs_as_close_as_kidneys_are_matched_apart(model_2d, seed):
    pair, labels = side_by_side([seed, seed + 1])
    taught = lesson(model_2d, pair, labels, spacing=0.8 * np.array(SPACING[2]), instances=2)
    assert dice(taught > 0, pair > 0) > 0.9


@pytest.mark.parametrize("cut", [0, 1])
def test_an_organ_that_the_patch_cuts_leaves_the_other_its_lesson(model_2d, cut):
    organs = [kidney_masks(2, [seed], max_shift=0)[:, 0].long() for seed in (100, 101)]
    organs[cut] = F.pad(organs[cut], [0, 0, -28, 28])
    pair, labels = torch.cat(organs, 2), torch.cat([clicked(organ) for organ in organs], 2)
    taught = lesson(model_2d, pair, labels, spacing=SPACING[2], instances=2).chunk(2, 2)
    assert (taught[cut] == -1).all()
    assert dice(taught[1 - cut] > 0, organs[1 - cut] > 0) > 0.9


def test_crowding_stays_a_share_in_a_large_batch():
    pair = torch.cat([acorns([100]), acorns([101])], 2)[:, ::2, ::2].expand(220, -1, -1)
    criterion = sl.PartialLabelLoss(acorn_model(), spacing=(2, 2))
    criterion(4 * one_hot(pair), pair)
    assert 0.5 < criterion.teachers[0].crowding < 1.001


@pytest.mark.parametrize("structures", [(1, 2, 3), ((1, 2), 1, 3)])
def test_the_masks_of_the_fit_are_neither_grown_nor_shrunk(structures):
    truth, criterion = acorns(range(40)), sl.PartialLabelLoss(acorn_model(structures))
    criterion(8 * one_hot(truth), clicked(truth))
    assert abs(criterion.teachers[0].population.growth) < 0.002


def test_a_network_that_copies_its_lessons_keeps_the_volume_of_the_masks(model_3d):
    masks = kidney_masks(3, range(8)).float()
    teacher, predicted = Teacher(model_3d, 1, Teaching()), masks
    spacing, labels = torch.tensor(SPACING[3]).expand(8, -1), clicked(masks.long(), 1)
    for _ in range(80):
        taught = teacher(3 * predicted - 1.5, (labels > 0).float(), labels >= 0, spacing, True)
        predicted = (taught.masks > 0.5).float()
    volumes = (m.flatten(1).sum(1).log().mean() for m in (predicted, kidney_masks(3, range(24))))
    assert abs(torch.sub(*volumes)) < 0.035


@pytest.mark.parametrize("fault", ["background alone", "a missing structure", "half out of view"])
def test_an_image_that_does_not_show_the_whole_organ_gets_no_lesson(fault):
    truth = acorns([100, 101])
    if fault == "a missing structure":
        truth[truth == 3] = 0
    if fault == "half out of view":
        truth = truth[:, 22:]
    labels = clicked(truth)
    if fault == "background alone":
        labels[labels > 0] = -100
    assert (lesson(acorn_model(), truth, labels) == -1).all()


def test_no_lesson_is_given_before_the_network_finds_the_organ(model_3d):
    masks = kidney_masks(3, range(100, 104))[:, 0].long()
    labels = torch.full_like(masks, -100)
    labels[:, 12] = masks[:, 12]
    assert (lesson(model_3d, 0 * masks, labels, spacing=SPACING[3]) == -1).all()
    assert (lesson(model_3d, masks, labels, spacing=SPACING[3]) == 1).flatten(1).any(1).all()


def test_the_state_moves_only_in_training_and_survives_a_nan():
    truth = acorns([100, 101])
    logits, labels = 4 * one_hot(truth), clicked(truth)
    criterion = sl.PartialLabelLoss(acorn_model(), ramp_steps=2)
    fresh = {name: value.clone() for name, value in criterion.state_dict().items()}
    criterion.eval()(logits, labels)
    with torch.no_grad():
        criterion.train()(logits, labels)
    torch.testing.assert_close(criterion.state_dict(), fresh)
    criterion(logits, labels)
    assert criterion(logits * torch.nan, labels).isnan()
    resumed = sl.PartialLabelLoss(acorn_model(), ramp_steps=2)
    resumed.load_state_dict(criterion.state_dict())
    assert criterion.teachers[0].population.moments[0].any()
    torch.testing.assert_close(
        gradient(resumed, logits, labels), gradient(criterion, logits, labels)
    )


def test_models_by_label_leave_other_classes_to_their_labels(model_2d):
    masks = kidney_masks(2, [100])[:, 0].long()
    logits, labels = 4 * one_hot(2 * masks, 3), clicked(2 * masks)
    logits[:, 1, :5, :5], logits[:, 2, -5:, -5:] = 8, 8
    pull = gradient(sl.PartialLabelLoss({2: model_2d}, ramp_steps=0), logits, labels)
    assert pull[0, 2, -5:, -5:].min() > 100 * pull[0, 1, :5, :5].max().abs()


def test_a_network_learns_more_from_the_same_clicks():
    truth, model = acorns(range(100, 132)), acorn_model()
    # Each structure has a brightness of its own, under noise.
    images = (truth + 0.7 * torch.randn(truth.shape))[:, None] - 0.5
    labels, scores = clicked(truth, 1), []
    for criterion in (torch.nn.CrossEntropyLoss(), sl.PartialLabelLoss(model, ramp_steps=30)):
        torch.manual_seed(0)
        net = UNet(2, 1, 4, (8, 16, 16))
        optimizer = torch.optim.Adam(net.parameters(), 0.02)
        for step in range(90):
            rows = torch.arange(4 * step, 4 * step + 4) % 24
            optimizer.zero_grad()
            criterion(net(images[rows]), labels[rows]).backward()
            optimizer.step()
        scores.append(mean_dice(net(images[24:]).argmax(1), truth[24:]))
    assert scores[1] > scores[0] + 0.1


@pytest.mark.parametrize("options", [{"weight": -1}, {"ramp_steps": -1}, {"instances": 0}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sl.PartialLabelLoss(acorn_model(), **options)


@pytest.mark.parametrize("channels", [2, 3])
def test_one_hot_padding_of_zeros_teaches_nothing(model_2d, channels, device):
    mask = kidney_masks(2, [100], device, scale=0.8)
    target = torch.cat([~mask, mask, mask & False][:channels], 1).float()
    target[..., :4] = 0
    logits = torch.randn_like(target).requires_grad_()
    sl.PartialLabelLoss({1: model_2d}, ramp_steps=0)(logits, target).backward()
    assert not logits.grad[..., :4].any()
    assert logits.grad[..., 4:].all()
    criterion = sl.PartialLabelLoss({1: model_2d}, ramp_steps=0)
    torch.testing.assert_close(
        criterion(logits, target), criterion(logits[..., 4:], target[..., 4:])
    )


def test_a_ring_of_any_thickness_gets_its_mask():
    def rings(seeds):
        maps = []
        for rng in map(np.random.default_rng, seeds):
            offsets = np.moveaxis(np.indices((72, 72)), 0, -1) - rng.uniform(32, 40, 2)
            radii = np.linalg.norm(offsets * rng.uniform(0.93, 1.07, 2), axis=-1)
            maps.append(abs(radii - rng.uniform(12, 24)) < rng.uniform(2, 4))
        return torch.as_tensor(np.stack(maps)).long()

    model = sl.fit_shape_model(rings(range(40)), pose="moments", cells=4000, progress=False)
    truth, criterion = rings(range(100, 140)), sl.PartialLabelLoss(model)
    criterion(8 * one_hot(truth, 2), clicked(truth))
    assert criterion.coverage()["whole"] > 0.9


def test_coverage_says_why_samples_got_no_mask():
    truth = acorns(range(100, 104))
    truth[1] = F.pad(truth[1], [0, 0, -22, 22])
    labels, logits = clicked(truth), 8 * one_hot(truth)
    labels[2], logits[3, 1:] = -100, -8
    criterion = sl.PartialLabelLoss(acorn_model())
    criterion(logits, labels)
    assert criterion.coverage(reset=True) == dict.fromkeys(
        ["whole", "cut", "absent", "misfit"], 0.25
    )
    assert not any(criterion.coverage().values())


@pytest.mark.parametrize("rows", [slice(None), slice(22, None)], ids=["whole", "patches"])
def test_patches_smaller_than_the_organ_bring_one_warning(rows, recwarn):
    truth, criterion = acorns([100])[:, rows], sl.PartialLabelLoss(acorn_model(), ramp_steps=0)
    for _ in range(110):
        criterion(8 * one_hot(truth), clicked(truth))
    advice = [warning for warning in recwarn if "ShapeModel.complete" in str(warning.message)]
    assert len(advice) == (rows.start is not None)


@pytest.mark.parametrize("loss", [sl.PartialLabelLoss, sl.ShapePriorLoss])
def test_a_spacing_in_centimetres_is_refused(model, dims, loss):
    masks = kidney_masks(dims, [100]).long()
    with pytest.raises(ValueError, match="units"):
        loss(model, spacing=np.divide(SPACING[dims], 10))(8.0 * masks - 4, clicked(masks))


@pytest.mark.parametrize("loss", [sl.ShapeLoss, sl.PartialLabelLoss, sl.ShapePriorLoss])
def test_a_loss_that_was_built_under_inference_mode_trains(loss):
    model, labels = acorn_model(), acorns([100])
    with torch.inference_mode():
        criterion = loss(model)
    logits = 4 * one_hot(labels.roll(2, 1))
    torch.testing.assert_close(*(gradient(one, logits, labels) for one in (criterion, loss(model))))
