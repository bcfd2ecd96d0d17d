"""Where ONNX Runtime runs, with a stand-in for its GPU build."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from xrayprep import InputError, UsageError
from xrayprep_detector.backends import onnx_engine

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
MODEL = (Path(__file__).parents[2] / "released/model.onnx").read_bytes()


@pytest.fixture
def gpu_build(monkeypatch):
    """Its CUDA provider is a plug-in, listed only once the libraries are loaded."""
    library = onnx_engine.import_onnxruntime()
    machine = SimpleNamespace(providers=[CPU], libraries=True, provider=True, gpu=True, asked=[])

    def preload_dlls():
        print("Skip loading CUDA and cuDNN DLLs since torch is imported.")
        if machine.libraries:
            machine.providers.insert(0, CUDA)

    def session(data, options, providers, **_):
        machine.asked.append(providers[0])
        on_gpu = providers != [CPU]
        if data != MODEL:
            raise RuntimeError("Protobuf parsing failed.")
        if on_gpu and not machine.gpu:
            raise RuntimeError("CUDA failure 100: no CUDA-capable device is detected")
        used = [CUDA, CPU] if on_gpu and machine.provider else [CPU]
        return SimpleNamespace(get_providers=lambda: used)

    monkeypatch.setattr(library, "cuda_version", "13.0")
    monkeypatch.setattr(library, "preload_dlls", preload_dlls)
    monkeypatch.setattr(library, "get_available_providers", lambda: machine.providers)
    monkeypatch.setattr(library, "InferenceSession", session)
    monkeypatch.setattr(onnx_engine, "_metadata", lambda _: None)
    return machine


def opened(device, data=MODEL):
    return onnx_engine.open_engine(data, device, "model.onnx")


@pytest.mark.parametrize(("device", "number"), [("auto", 0), ("cuda", 0), ("cuda:1", 1)])
def test_pips_cuda_libraries_are_loaded_first(gpu_build, device, number, capsys):
    assert opened(device).description == "onnxruntime, cuda, float32"
    assert gpu_build.asked == [(CUDA, {"device_id": number, "use_tf32": 0})]
    assert capsys.readouterr().out == ""


def test_the_cpu_needs_no_cuda_library(gpu_build):
    assert opened("cpu").description == "onnxruntime, cpu, float32"
    assert gpu_build.providers == [CPU]


@pytest.mark.parametrize("missing", ["libraries", "provider", "gpu"])
def test_without_cuda_auto_says_so_and_cuda_is_refused(gpu_build, missing, caplog):
    setattr(gpu_build, missing, False)
    assert opened("auto").description == "onnxruntime, cpu, float32"
    assert caplog.text.count("running on the CPU") == 1
    with pytest.raises(UsageError, match="--device cuda is not available"):
        opened("cuda")


def test_a_bad_file_is_not_blamed_on_the_gpu(gpu_build):
    with pytest.raises(InputError, match=r"model\.onnx.*Protobuf"):
        opened("cuda", b"something else")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's cores")
@pytest.mark.parametrize(("limit", "threads"), [("", 1), ("0", 1), ("2", 2)])
def test_it_takes_as_many_threads_as_the_process_has_cores(limit, threads, monkeypatch, caplog):
    """With no number, 0, it would pin a thread to each of the machine's cores."""
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5})
    assert opened("auto").session.get_session_options().intra_op_num_threads == threads
    assert caplog.text == ""
