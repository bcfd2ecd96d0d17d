"""A network with the kernels against the plain one, which also serves when they are gone."""

import copy
import sys
from functools import partial

import pytest
import torch

from detector.networks import CPU, gradients, make_targets, randomised
from xrayprep_detector import Detector
from xrayprep_detector.backends.acceleration import sampling, scan_cpu
from xrayprep_detector.backends.acceleration.install import install
from xrayprep_detector.backends.torch_engine import Runtime
from xrayprep_detector.models import TINY, build_model
from xrayprep_detector.models.deim.deformable import Memory
from xrayprep_detector.models.layers.savss import ScanMixer
from xrayprep_detector.models.scan.operation import selective_scan

FOLDER = "xrayprep_detector.backends.acceleration"


def is_plain(network):
    scans = {each.scan for each in network.modules() if hasattr(each, "scan")}
    samples = {each.sample for each in network.modules() if hasattr(each, "sample")}
    return (scans == {selective_scan}, samples == {Memory.sample})


@pytest.mark.parametrize("threads", [1, 3])
def test_a_training_step_is_the_same_with_the_kernels(threads):
    plain = randomised(build_model(TINY, 2))
    install(fast := copy.deepcopy(plain), torch.device("cpu"))
    assert (is_plain(plain), is_plain(fast)) == ((True, True), (False, False))
    assert fast.state_dict().keys() == plain.state_dict().keys()
    torch.set_num_threads(threads)
    batch, results = (torch.rand(2, 1, 96, 128), make_targets(2, 1)), []
    for network in (plain, fast):
        torch.manual_seed(1)
        losses, found = gradients(network, *batch)
        results.append((losses, torch.cat([gradient.flatten() for gradient in found])))
    torch.testing.assert_close(results[0][0], results[1][0], rtol=1e-3, atol=1e-5)
    assert (results[0][1] - results[1][1]).norm() < 0.02 * results[1][1].norm()


def delete_the_folder(patch):
    for name in [name for name in sys.modules if name.startswith(FOLDER)]:
        patch.setitem(sys.modules, name, None)


def break_a_kernel(patch):
    patch.setattr(scan_cpu, "launch", None)


def spoil_a_result(patch):
    patch.setattr(sampling, "sample", lambda *inputs: 2 * Memory.sample(*inputs))


@pytest.mark.parametrize("mishap", [delete_the_folder, break_a_kernel, spoil_a_result])
def test_without_working_kernels_the_plain_network_finds_the_same(overfitted, mishap, caplog):
    data, result = overfitted
    fast = Detector.load(result.best, device="cpu", precision="float32")
    with pytest.MonkeyPatch.context() as patch:
        mishap(patch)
        plain = Detector.load(result.best, device="cpu", precision="float32")
    assert caplog.text.count("running the plain network") == 1
    assert is_plain(plain.engine.network) == (True, True)
    assert is_plain(fast.engine.network) == (False, False)
    for image in sorted(data.glob("val/*.tif"))[1:]:
        found, wanted = (each.detect(image, threshold=0)[0] for each in (fast, plain))
        assert (found.label, found.score) == (wanted.label, pytest.approx(wanted.score, abs=1e-4))
        assert found.bbox == pytest.approx(wanted.bbox, abs=0.02)


def no_compiler(kernel, *inputs):
    raise RuntimeError("Failed to find C compiler.")


def forgets_between_chunks(kernel, *inputs):
    *floats, orders = inputs
    return kernel(*floats, torch.cat([orders[:, :16], orders[:, 16:].flip(1)], 1))


def walks_one_path(kernel, *inputs):
    return kernel(*inputs[:-1], inputs[-1][:1].expand_as(inputs[-1]).contiguous())


def gives_nan(kernel, *inputs):
    return kernel(inputs[0] * torch.nan, *inputs[1:])


def misplaces_its_first_input(kernel, first, *others):
    return kernel(first.flip(0), *others)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    "fault",
    [no_compiler, forgets_between_chunks, walks_one_path, gives_nan, misplaces_its_first_input],
)
def test_a_scan_kernel_that_fails_or_differs_is_not_used(direction, fault, monkeypatch, caplog):
    monkeypatch.setattr(scan_cpu, direction, partial(fault, getattr(scan_cpu, direction)))
    runtime = Runtime(CPU, "float32")
    # Whatever the modes are now, this one may be trained later.
    with torch.no_grad():
        assert runtime.place(ScanMixer(16).eval()).scan is selective_scan
    assert caplog.text.count("running the plain network") == 1
    frozen = runtime.place(ScanMixer(16).requires_grad_(False))
    assert (frozen.scan is selective_scan) == (direction == "forward")


def test_bfloat16_finds_what_float32_does(overfitted):
    data, result = overfitted
    both = [Detector.load(result.best, device="cpu", precision=p) for p in ("bfloat16", "float32")]
    for image in sorted(data.glob("val/*.tif"))[1:]:
        found, wanted = (each.detect(image, threshold=0)[0] for each in both)
        assert (found.label, found.score) == (wanted.label, pytest.approx(wanted.score, abs=0.05))
        assert found.bbox == pytest.approx(wanted.bbox, abs=0.5)


@pytest.mark.parametrize("width", [32, 64])
def test_sampling_matches_grid_sample(width):
    maps = [torch.randn(2, width, *size) for size in [(6, 9), (3, 4)]]
    locations = 1.6 * torch.rand(2, 7, 2, 5, 2) - 0.3  # Inside, on the border and outside.
    inputs = [tensor.requires_grad_() for tensor in (*maps, locations, torch.rand(2, 7, 2, 5))]
    results = []
    for sample in (sampling.sample, Memory.sample):
        out = sample(Memory(maps, 2, (3, 2)), *inputs[2:])
        results.append([out, *torch.autograd.grad(out.sin().sum(), inputs)])
    assert results[0][0].grad_fn.name() != results[1][0].grad_fn.name()
    for found, wanted in zip(*results, strict=True):
        assert (found - wanted).norm() <= 1e-5 * (wanted.norm() + 1)


@pytest.mark.parametrize("wild", [torch.nan, torch.inf, -1e30])
def test_sampling_reads_nothing_at_wild_locations(wild):
    memory = Memory([torch.ones(1, 16, 2, 2)], 1, (1,))
    locations = torch.full((1, 1, 1, 1, 2), wild)
    assert not sampling.sample(memory, locations, torch.ones(1, 1, 1, 1)).any()
