import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from xrayprep_detector.models.kernels import launch, scan_cpu
from xrayprep_detector.models.scan import operation, portable
from xrayprep_detector.models.scan.operation import selective_scan
from xrayprep_detector.models.scan.orders import scan_orders


def plain_loop(signal, step, rate, write, read, orders):
    out = [0] * signal.shape[1]
    for path, order in enumerate(orders.tolist()):
        state = 0
        for p in order:
            added = (step[:, p] * signal[:, p])[..., None] * write[:, path, p, None]
            state = (step[:, p, :, None] * rate).exp() * state + added
            out[p] = out[p] + (state * read[:, p, None]).sum(-1)
    return torch.stack(out, 1)


def make_inputs(batch, height, width, channels, largest_step=0.5, paths=slice(None)):
    orders = torch.from_numpy(scan_orders(height, width).orders)[paths]
    length = height * width
    return (
        torch.randn(batch, length, channels),
        largest_step * torch.rand(batch, length, channels) ** 4,
        -16 * torch.rand(channels, 16) ** 2,
        torch.randn(batch, len(orders), length, 16),
        torch.randn(batch, length, 16),
        orders,
    )


def assert_matches_loop(backend, inputs, device="cpu"):
    exact = [tensor.double().requires_grad_() for tensor in inputs[:5]]
    out = plain_loop(*exact, inputs[5])
    d_out = torch.randn(out.shape)
    expected = (out, *torch.autograd.grad(out, exact, d_out.double()))
    d_out, *inputs = (tensor.to(device).contiguous() for tensor in (d_out, *inputs))
    actual = (backend.forward(*inputs), *backend.backward(d_out, *inputs))
    for found, wanted in zip(actual, expected, strict=True):
        tolerance = 2e-5 * wanted.abs().max().item() + 1e-7
        torch.testing.assert_close(found.cpu().double(), wanted, rtol=0, atol=tolerance)


def interpret_triton_kernels():
    from xrayprep_detector.models.kernels import scan_cuda

    torch.manual_seed(0)
    scan_cuda.TILE.update(STEPS=4, BLOCK=2)  # Ragged chunks and blocks, at the interpreter's pace.
    assert_matches_loop(scan_cuda, make_inputs(2, 2, 5, 3, paths=slice(1, 3)))


def compile_triton_kernels():
    import triton
    from triton.backends.compiler import GPUTarget

    from xrayprep_detector.models.kernels.scan_cuda import TILE, _backward, _forward

    types = {"orders": "*i64", "paths": "i32", "length": "i32", "channels": "i32"}
    for kernel, fixed in [(_forward, {"STARTS": False, **TILE}), (_backward, TILE)]:
        signature = {
            name: "constexpr" if name in fixed else types.get(name, "*fp32")
            for name in kernel.arg_names
        }
        source = triton.compiler.ASTSource(kernel, signature, fixed)
        assert triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["cubin"]


def test_orders_and_codes_on_a_small_grid():
    orders, codes = scan_orders(3, 4)
    assert orders.tolist() == [
        [11, 10, 9, 8, 4, 5, 6, 7, 3, 2, 1, 0],
        [0, 4, 8, 9, 5, 1, 2, 6, 10, 11, 7, 3],
        [0, 4, 1, 2, 5, 8, 9, 6, 3, 7, 10, 11],
        [3, 7, 2, 1, 6, 11, 10, 5, 0, 4, 9, 8],
    ]
    assert [code[order].tolist() for code, order in zip(codes, orders, strict=True)] == [
        [0, 2, 2, 2, 3, 1, 1, 1, 3, 2, 2, 2],
        [0, 4, 4, 1, 3, 3, 1, 4, 4, 1, 3, 3],
        [0, 1, 4, 1, 1, 4, 4, 1, 1, 1, 4, 4],
        [0, 1, 4, 1, 1, 4, 4, 1, 1, 1, 4, 4],
    ]


@pytest.mark.parametrize(("height", "width"), [(1, 1), (1, 5), (6, 1), (4, 7), (7, 4)])
def test_each_path_visits_every_pixel_once_by_neighbours(height, width):
    for order in scan_orders(height, width).orders:
        assert sorted(order) == list(range(height * width))
        for axis in divmod(order, width):
            assert (abs(axis[1:] - axis[:-1]) <= 1).all()


@pytest.mark.parametrize("backend", [scan_cpu, portable])
@pytest.mark.parametrize("shape", [(2, 7, 11, 53), (1, 1, 1, 3), (1, 6, 6, 4, 30.0)])
def test_forward_and_backward_match_a_float64_loop(backend, shape):
    assert_matches_loop(backend, make_inputs(*shape))


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("check", [interpret_triton_kernels, compile_triton_kernels])
def test_triton_kernels_without_a_gpu(check, tmp_path):
    # Triton chooses its mode when it is first imported, so each check needs its own process.
    interpret = str(int(check is interpret_triton_kernels))
    environment = os.environ | {"TRITON_INTERPRET": interpret, "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, __file__, check.__name__], env=environment, check=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_cuda_backend_matches_the_loop_on_a_gpu():
    assert_matches_loop(operation.backend("cuda"), make_inputs(2, 7, 11, 53), "cuda")


def test_other_devices_get_the_portable_form():
    assert operation.backend("mps") is portable


@pytest.mark.parametrize("openmp", [True, False])
def test_the_thread_count_does_not_change_a_bit(openmp, monkeypatch):
    if not openmp:
        monkeypatch.setattr(launch, "_openmp", lambda: None)
    inputs = make_inputs(2, 5, 6, 100)
    floats = [tensor.requires_grad_() for tensor in inputs[:5]]
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        out = selective_scan(*inputs)
        results.append((out, *torch.autograd.grad(out.square().sum(), floats)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_it_stays_in_float32_under_autocast():
    inputs = make_inputs(1, 3, 4, 8)
    with torch.autocast("cpu", torch.bfloat16):
        out = selective_scan(*inputs)
    assert torch.equal(out, selective_scan(*inputs))


def test_nan_is_not_swallowed():
    inputs = make_inputs(1, 3, 4, 8)
    inputs[2][0, 0] = torch.nan
    assert selective_scan(*inputs)[..., 0].isnan().all()


def test_wrong_shapes_never_reach_a_kernel():
    signal, *others = make_inputs(1, 3, 4, 8)
    with pytest.raises(ValueError, match="shapes"):
        selective_scan(signal[:, :5], *others)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
