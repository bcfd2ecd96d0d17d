"""The batched loss against its definition, written out one pair at a time."""

import itertools
import math
from collections import Counter, defaultdict

import pytest
import torch
from torch.nn import functional

from xrayprep_detector.models import Target
from xrayprep_detector.models.boxes import cxcywh_to_xyxy, iou_and_giou
from xrayprep_detector.models.deim.decoder import Decoded
from xrayprep_detector.models.deim.denoising import noise_truth, pad_targets
from xrayprep_detector.models.deim.distribution import bin_values, decode_boxes, encode_edges
from xrayprep_detector.models.deim.losses import deim_losses
from xrayprep_detector.models.deim.matching import match, unite
from xrayprep_detector.models.deim.selection import Proposals, anchors

VALUES = bin_values()


def random_boxes(*shape):
    return torch.cat([0.4 + 0.2 * torch.rand(*shape, 2), 0.1 + 0.3 * torch.rand(*shape, 2)], -1)


def random_truth(*counts):
    targets = [Target(torch.randint(3, (count,)), random_boxes(count)) for count in counts]
    return pad_targets(targets, torch.device("cpu"))


def overlap(first, second):
    return iou_and_giou(cxcywh_to_xyxy(first), cxcywh_to_xyxy(second))


def best_pairs(logits, boxes, truth):
    """Return {(image, query): target}, by trying every assignment."""

    def cost(image, query, target):
        p, wanted = (
            logits[image, query, truth.labels[image, target]].sigmoid(),
            truth.boxes[image, target],
        )
        focal = 0.25 * (1 - p) ** 2 * -p.log() - 0.75 * p**2 * -(1 - p).log()
        box = boxes[image, query]
        return 2 * focal + 5 * (box - wanted).abs().sum() - 2 * overlap(box, wanted)[1]

    pairs = {}
    for image, count in enumerate(truth.counts):
        options = itertools.permutations(range(logits.shape[1]), count)
        best = min(options, key=lambda qs: sum(cost(image, q, t) for t, q in enumerate(qs)))
        pairs |= {(image, query): target for target, query in enumerate(best)}
    return pairs


def plain_terms(logits, boxes, edges, own, union, truth, n, n_union, counts):
    terms = defaultdict(float)
    first_layer = len(logits) - len(edges)
    for output in range(len(logits)):
        for index in itertools.product(*map(range, logits.shape[1:])):
            logit, key = logits[output][index], index[:2]
            goal, weight = torch.zeros(()), logit.sigmoid().detach() ** 1.5
            if key in own[output] and truth.labels[key[0], own[output][key]] == index[2]:
                iou = overlap(boxes[output][key], truth.boxes[key[0], own[output][key]])[0]
                goal, weight = iou.detach() ** 1.5, 1
            terms["mal"] += weight * functional.binary_cross_entropy_with_logits(logit, goal) / n
        ious = {}
        for key, target in union.items():
            wanted = truth.boxes[key[0], target]
            iou, giou = overlap(boxes[output][key], wanted)
            ious[key] = iou.detach()
            terms["l1"] += 5 * (boxes[output][key] - wanted).abs().sum() / n_union
            terms["giou"] += 2 * (1 - giou) / n_union
            for edge in range(4 if output >= first_layer else 0):
                base = boxes[first_layer - 1][key].tolist()
                distance = (cxcywh_to_xyxy(wanted)[edge] - base[edge % 2]) * (1 if edge > 1 else -1)
                offset = (4 * distance / base[2 + edge % 2] - 2).clamp(-4, 4)
                low = min(31, int((offset >= VALUES).sum()) - 1)
                up = (offset - VALUES[low]) / (VALUES[low + 1] - VALUES[low])
                log_p = edges[output - first_layer][key][edge].log_softmax(0)
                entropy = -(1 - up) * log_p[low] - up * log_p[low + 1]
                terms["fgl"] += 0.15 * ious[key] * entropy / n_union
        if first_layer <= output < len(logits) - 1:
            sides = {True: [], False: []}
            for key in itertools.product(*map(range, logits.shape[1:3])):
                teacher = (edges[-1][key].detach() / 5).softmax(-1)
                student = (edges[output - first_layer][key] / 5).log_softmax(-1)
                weight = ious.get(key, logits[-1][key].detach().sigmoid().max())
                divergence = functional.kl_div(student, teacher, reduction="none").sum(-1)
                sides[key in union].append(25 * weight * divergence)
            roots = [math.sqrt(count) for count in counts]
            means = [torch.cat(sides[side]).mean() for side in (True, False)]
            terms["ddf"] += 1.5 * (roots[0] * means[0] + roots[1] * means[1]) / sum(roots)
    return terms


def test_every_term_and_gradient_matches_its_definition():
    truth, queries, layers = random_truth(2, 0, 1), 4, 3
    noised = noise_truth(truth, 3, budget=4)
    extra = noised.labels.shape[1]
    shape = (3, extra + queries)
    proposals = Proposals(None, torch.randn(3, queries, 3), random_boxes(3, queries))
    decoded = Decoded(
        torch.randn(1 + layers, *shape, 3),
        random_boxes(1 + layers, *shape),
        3 * torch.randn(layers, *shape, 4, 33),
    )
    leaves = [tensor.requires_grad_() for tensor in (*proposals[1:], *decoded)]

    denoised, ordinary = decoded.split(extra)
    logits = torch.cat([proposals.logits[None], ordinary.logits])
    boxes = torch.cat([proposals.boxes[None], ordinary.boxes])
    own = [best_pairs(*output, truth) for output in zip(logits, boxes, strict=True)]
    union = {
        key: Counter(pairs[key] for pairs in reversed(own) if key in pairs).most_common(1)[0][0]
        for key in set().union(*own)
    }
    counts = (len(union), 3 * queries - len(union))
    expected = plain_terms(logits, boxes, ordinary.edges, own, union, truth, 3, len(union), counts)
    fixed = {(0, 0): 0, (0, 1): 1, (0, 4): 0, (0, 5): 1, (2, 0): 0, (2, 4): 0}
    for name, term in plain_terms(*denoised, [fixed] * 4, fixed, truth, 6, 6, counts).items():
        expected[f"{name}_denoising"] = term

    actual = deim_losses(proposals, decoded, noised, truth, VALUES)
    torch.testing.assert_close(actual, dict(expected), rtol=1e-4, atol=1e-6)
    gradients = [torch.autograd.grad(sum(terms.values()), leaves) for terms in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_iou_and_giou_of_known_boxes():
    first = torch.tensor([0.0, 0, 2, 2])
    others = torch.tensor([[1.0, 1, 3, 3], [3, 0, 4, 2], [0, 0, 2, 2], [1, 1, 1, 1]])
    iou, giou = iou_and_giou(first, others)
    assert iou.tolist() == pytest.approx([1 / 7, 0, 1, 0])
    assert giou.tolist() == pytest.approx([1 / 7 - 2 / 9, -1 / 4, 1, 0])


def test_bin_values():
    assert VALUES[[0, 16, 17, 31, 32]].tolist() == pytest.approx([-4, 0, 0.0760, 2, 4], abs=1e-4)
    assert torch.equal(VALUES, -VALUES.flip(0))


def test_encoded_edges_decode_to_the_box():
    base = random_boxes(50)
    wanted = base + 0.03 * (torch.rand(50, 4) - 0.5)
    below, above = encode_edges(cxcywh_to_xyxy(wanted), base, VALUES)
    bins = functional.one_hot(torch.stack([below, below + 1]), 33).float()
    probabilities = bins[0].lerp(bins[1], above[..., None])
    torch.testing.assert_close(decode_boxes(probabilities, base, VALUES), wanted)


def test_more_boxes_than_queries_use_every_query_once():
    assigned = match(torch.randn(2, 1, 3, 3), random_boxes(2, 1, 3), random_truth(7))
    assert all(len(set(row.tolist()) - {-1}) == 3 for row in assigned[:, 0])


def test_the_union_keeps_each_querys_most_frequent_box():
    assigned = torch.tensor([[[2, -1, -1]], [[1, -1, -1]], [[1, 0, -1]]])
    assert unite(assigned).tolist() == [[1, 0, -1]]


def test_denoising_noise_stays_in_its_bands():
    truth = random_truth(1)
    truth.boxes[:] = torch.tensor([0.5, 0.5, 0.2, 0.1])
    noised = noise_truth(truth, 4, budget=2000)
    moves = cxcywh_to_xyxy(noised.boxes[0]) - cxcywh_to_xyxy(truth.boxes[0])
    near = moves[noised.assigned[0] == 0].abs() / torch.tensor([0.1, 0.05, 0.1, 0.05])
    assert len(near) == 2000
    assert 0.99 < near.max() < 1.001
    assert (
        moves[noised.assigned[0] < 0].abs().mean() > 2 * moves[noised.assigned[0] == 0].abs().mean()
    )
    assert (noised.labels != truth.labels).float().mean() == pytest.approx(0.25 * 3 / 4, abs=0.03)


def test_no_query_sees_another_groups_answer():
    visible = noise_truth(random_truth(1), 3, budget=2).visibility(ordinary=1)
    assert visible.int().tolist() == [[1, 1, 0, 0, 1]] * 2 + [[0, 0, 1, 1, 1]] * 2 + [
        [0, 0, 0, 0, 1]
    ]


def test_anchors_follow_an_oblong_map_and_avoid_its_border():
    boxes, valid, _ = anchors(((2, 80), (1, 40)), torch.device("cpu"))
    assert boxes[81].tolist() == pytest.approx([1.5 / 80, 0.75, 0.05, 0.05])
    assert boxes[160].tolist() == pytest.approx([0.5 / 40, 0.5, 0.1, 0.1])
    assert (~valid).nonzero()[:, 0].tolist() == [0, 79, 80, 159]


@pytest.mark.parametrize("size", [(1, 49), (50, 51), (149, 150), (151, 256)])
def test_the_valid_anchors_are_those_over_a_hundredth_from_the_border(size):
    _, valid, count = anchors((size,), torch.device("cpu"))
    y, x = ((torch.arange(side, dtype=torch.float64) + 0.5) / side for side in size)
    wanted = ((y > 0.01) & (y < 0.99))[:, None] & (x > 0.01) & (x < 0.99)
    assert torch.equal(valid, wanted.flatten()) and count == wanted.sum()
