import math

import pytest
import torch

from xrayprep_detector.models import LMHD_TINY, Target, build_model
from xrayprep_detector.models.lmhd.assigner import Truths, assign, flatten_targets
from xrayprep_detector.models.lmhd.box_losses import choose_box_loss, ciou, piou2, shape_iou
from xrayprep_detector.models.lmhd.head import decode_boxes
from xrayprep_detector.models.lmhd.losses import distribution_focal_loss, lmhd_losses

CHECKS = {"piou": 0.90516, "piou2": 1.06218, "ciou": 0.90054, "eiou": 1.08165, "shape-iou": 0.90996}


@pytest.fixture
@torch.no_grad()
def untrained():
    return build_model(LMHD_TINY, 3).eval().dense(torch.rand(2, 1, 96, 128))


@pytest.fixture
def scattered(untrained):
    edges = torch.randn_like(untrained.edges) - 0.6 * torch.arange(16)
    return untrained._replace(logits=torch.randn_like(untrained.logits), edges=edges)


def one_truth(*box):
    return Truths(torch.tensor([1]), torch.tensor([2]), torch.tensor([box], dtype=torch.float32))


def random_truths(count):
    low = 60 * torch.rand(count, 2)
    boxes = torch.cat([low, low + 9 + 50 * torch.rand(count, 2)], 1)
    return Truths(torch.randint(2, (count,)), torch.randint(3, (count,)), boxes)


@pytest.mark.parametrize("name", CHECKS)
def test_box_losses_at_worked_perfect_and_empty_boxes(name):
    found = torch.tensor([[1.0, 1, 5, 4], [2, 2, 6, 8], [3, 3, 3, 3]], requires_grad=True)
    losses = choose_box_loss(name)(found, torch.tensor([2.0, 2, 6, 8]))
    assert losses[:2].tolist() == pytest.approx([CHECKS[name], 0], abs=1e-5)
    losses.sum().backward()
    assert found.grad.isfinite().all()


def test_shape_iou_minds_errors_across_the_short_side():
    tall = torch.tensor([0.0, 0, 4, 16])
    across, along = tall + torch.tensor([[1.0, 0, 1, 0], [0, 1, 0, 1]])
    assert shape_iou(across, tall, 1) > shape_iou(across, tall)
    assert shape_iou(along, tall, 1) < shape_iou(along, tall)


@pytest.mark.parametrize("detach", [False, True])
def test_piou2_enlarges_a_far_too_large_box_unless_its_focus_is_detached(detach):
    radius, square = torch.tensor(4.0, requires_grad=True), torch.tensor([-1.0, -1, 1, 1])
    piou2(radius * square, square, detach_focus=detach).backward()
    assert (radius.grad > 0) == detach


def test_the_focal_loss_shares_a_distance_between_two_bins():
    edges = torch.randn(3, 16)
    cost = -edges.log_softmax(1)
    expected = [0.75 * cost[0, 2] + 0.25 * cost[0, 3], cost[1, 0]]
    expected.append(0.01 * cost[2, 14] + 0.99 * cost[2, 15])
    found = distribution_focal_loss(edges, torch.tensor([2.25, -1, 40]))
    torch.testing.assert_close(found, torch.stack(expected))


def test_cells_and_boxes_keep_x_and_y_apart(untrained):
    assert untrained.points[[1, 16, 192, -1]].tolist() == [[12, 4], [4, 12], [8, 8], [112, 80]]
    edges = 50 * torch.eye(16)[[1, 2, 3, 4]]
    box = decode_boxes(edges, untrained.points[-1], untrained.strides[-1])
    assert box.tolist() == pytest.approx([80, 16, 208, 208])
    some = Target(torch.tensor([2]), torch.tensor([[0.5, 0.25, 0.25, 0.5]]))
    none = Target(torch.zeros(0), torch.zeros(0))
    truths = flatten_targets([none, some], torch.zeros(2, 1, 96, 128))
    torch.testing.assert_close(truths, one_truth(48, 0, 80, 48))


def test_the_assigner_equals_the_method_written_as_loops(scattered):
    truths, owners = random_truths(12), {}
    found = decode_boxes(scattered.edges, scattered.points, scattered.strides)
    for index, (image, label, box) in enumerate(zip(*truths, strict=True)):
        overlaps = (1 - ciou(found[image], box)).clamp(min=0).tolist()
        scores = scattered.logits[image, :, label].sigmoid().tolist()
        inside = [
            (scores[cell] ** 0.5 * overlaps[cell] ** 6, overlaps[cell], cell)
            for cell, (x, y) in enumerate(scattered.points.tolist())
            if box[0] < x < box[2] and box[1] < y < box[3]
        ]
        for alignment, overlap, cell in sorted(inside, reverse=True)[:10]:
            key = (int(image), cell)
            owners[key] = max(owners.get(key, (-1,)), (overlap, alignment, index))
    expected = {}
    for key, (_, alignment, index) in owners.items():
        overlaps, alignments, _ = zip(*(o for o in owners.values() if o[2] == index), strict=True)
        expected[*key, int(truths.labels[index])] = (
            alignment * max(overlaps) / (max(alignments) + 1e-9)
        )

    (images, labels, _), cells, scores = assign(scattered, truths, tiny_defects=False)
    keys = zip(images.tolist(), cells.tolist(), labels.tolist(), strict=True)
    assert dict(zip(keys, scores.tolist(), strict=True)) == pytest.approx(expected, abs=1e-5)


def test_a_box_between_the_cells_gets_the_nearest_fine_one(untrained):
    truths = one_truth(13, 37.5, 18, 43.5)  # A coarse cell's centre, (16, 48), is near too.
    assert len(assign(untrained, truths, tiny_defects=False).cells) == 0
    assert untrained.points[assign(untrained, truths).cells].tolist() == [[12, 44]]


@pytest.mark.parametrize("box", [(10, 10, 22, 22), (11, 2, 13, 30)])
def test_a_small_box_has_a_target_from_the_first_step(untrained, box):
    assert assign(untrained, one_truth(*box), tiny_defects=False).scores.max() < 1e-5
    assert assign(untrained, one_truth(*box)).scores.max() == pytest.approx(0.1)


def test_the_terms_have_their_published_weights(untrained):
    dense = untrained._replace(logits=0 * untrained.logits, edges=0 * untrained.edges)
    positives = assign(dense, one_truth(5, 5, 125, 95))
    losses = lmhd_losses(dense, positives, lambda found, _: torch.ones(len(found)))
    expected = {
        "class": 0.5 * math.log(2) * dense.logits.numel() / float(positives.scores.sum()),
        "box": 7.5,
        "dfl": 1.5 * math.log(16),
    }
    assert {name: float(each) for name, each in losses.items()} == pytest.approx(expected, rel=1e-4)
