import pytest
import torch
from torch import nn

from xrayprep_detector.training.muon import Muon, orthogonalise


@pytest.mark.parametrize("shape", [(2, 16, 48), (2, 48, 16)])
def test_muon_keeps_directions_and_evens_out_their_sizes(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalise(matrices) @ right.mT
    assert (core - torch.eye(16)).abs().max() < 0.35


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
@pytest.mark.parametrize("shape", [(48, 16), (16, 16, 3, 3)])
def test_the_update_is_that_of_torchs_muon(shape):
    torch.manual_seed(0)
    start, settings = torch.randn(shape), {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.05}
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.flatten(1).clone())
    own = Muon([ours], **settings, dtype=torch.float32)
    reference = torch.optim.Muon([theirs], **settings, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.flatten(1).clone()
        own.step()
        reference.step()
    assert (ours.flatten(1) - theirs).norm() < 0.03 * (theirs - start.flatten(1)).norm()
