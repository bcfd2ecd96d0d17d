import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from detector.networks import SCAN_SHAPES, assert_matches_loop, scan_inputs
from xrayprep_detector.backends.acceleration import launch, scan_cpu


def interpret_triton_kernels():
    from xrayprep_detector.backends.acceleration import scan_cuda

    torch.manual_seed(0)
    scan_cuda.TILE.update(STEPS=4, BLOCK=2)  # Ragged chunks and blocks, at the interpreter's pace.
    assert_matches_loop(scan_cuda, scan_inputs(2, 2, 5, 3, paths=slice(1, 3)))


def compile_triton_kernels():
    import triton
    from triton.backends.compiler import GPUTarget

    from xrayprep_detector.backends.acceleration.scan_cuda import TILE, _backward, _forward

    types = {"orders": "*i64", "paths": "i32", "length": "i32", "channels": "i32"}
    for kernel, fixed in [(_forward, {"STARTS": False, **TILE}), (_backward, TILE)]:
        signature = {
            name: "constexpr" if name in fixed else types.get(name, "*fp32")
            for name in kernel.arg_names
        }
        source = triton.compiler.ASTSource(kernel, signature, fixed)
        assert triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["cubin"]


@pytest.mark.parametrize("shape", SCAN_SHAPES)
def test_forward_and_backward_match_a_float64_loop(shape):
    assert_matches_loop(scan_cpu, scan_inputs(*shape))


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("check", [interpret_triton_kernels, compile_triton_kernels])
def test_triton_kernels_without_a_gpu(check, tmp_path):
    # Triton chooses its mode when it is first imported, so each check needs its own process.
    interpret = str(int(check is interpret_triton_kernels))
    environment = os.environ | {"TRITON_INTERPRET": interpret, "TRITON_CACHE_DIR": str(tmp_path)}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, __file__, check.__name__], env=environment, check=True)


@pytest.mark.parametrize("openmp", [True, False])
def test_the_thread_count_does_not_change_a_bit(openmp, monkeypatch):
    if not openmp:  # As with a torch that was built on another threading library.
        monkeypatch.setattr(launch, "_openmp", lambda: None)
    inputs, results = scan_inputs(2, 5, 6, 100), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        out = scan_cpu.forward(*inputs)
        results.append((out, *scan_cpu.backward(out, *inputs)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_nan_is_not_swallowed():
    inputs = scan_inputs(1, 3, 4, 8)
    inputs[2][0, 0] = torch.nan
    assert scan_cpu.forward(*inputs)[..., 0].isnan().all()


def test_an_error_on_another_thread_reaches_the_caller():
    def fail(first, last):
        if first:
            raise MemoryError

    torch.set_num_threads(2)
    with pytest.raises(MemoryError):
        launch.launch(fail, 2)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
