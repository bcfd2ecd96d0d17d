import torch

from xrayprep_detector.models import Target
from xrayprep_detector.models.deim.denoising import pad_targets
from xrayprep_detector.models.deim.dense import dense_loss
from xrayprep_detector.models.deim.selection import anchors

ANCHORS = anchors(((16, 16), (8, 8), (4, 4)), torch.device("cpu")).boxes


def raised_by(boxes, labels):
    """Return (image, token, class) of the logits that a step would raise, in a batch of two."""
    targets = [Target(torch.zeros(0).long(), torch.zeros(0, 4)), Target(labels, boxes)]
    logits = torch.full((2, len(ANCHORS), 3), -2.0, requires_grad=True)
    dense_loss(logits, ANCHORS, pad_targets(targets, torch.device("cpu"))).backward()
    assert logits.grad.isfinite().all() and logits.grad.ne(0).all()
    return (logits.grad < 0).nonzero()


def test_the_tokens_on_a_small_defect_are_raised_and_all_others_lowered():
    box = torch.tensor([[0.3, 0.72, 0.04, 0.04]])
    image, token, label = raised_by(box, torch.tensor([2])).T
    assert (image.tolist(), label.tolist()) == ([1] * 3, [2] * 3)
    assert (ANCHORS[token, :2] - box[:, :2]).abs().max() < 1 / 8
    assert 11 * 16 + 4 in token  # The finest cell that holds its centre.


def test_a_batch_without_defects_raises_nothing():
    assert not len(raised_by(torch.zeros(0, 4), torch.zeros(0).long()))
