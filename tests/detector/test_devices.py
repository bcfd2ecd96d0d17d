"""What a GPU needs of the networks and of training, checked without one."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import xrayprep
from detector.networks import CPU, SMALL
from detector.second_device import DEVICE, second_device
from xrayprep import UsageError
from xrayprep_detector import TrainOptions
from xrayprep_detector.backends import torch_engine
from xrayprep_detector.backends.torch_engine import Runtime, TorchEngine
from xrayprep_detector.models import build_model
from xrayprep_detector.models.scan.orders import scan_orders
from xrayprep_detector.training import distributed
from xrayprep_detector.training.batches import Example
from xrayprep_detector.training.distributed import Distributed, join_processes
from xrayprep_detector.training.settings import make_plan
from xrayprep_detector.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("one_thread")


class Elsewhere(Runtime):
    def autocast(self):
        return nullcontext()  # Torch has none for this device.


ELSEWHERE = Elsewhere(DEVICE, "float32")


@pytest.mark.parametrize(
    "trip",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x[torch.arange(1)],
        lambda x: x / x.new_tensor([3, 4]),
        lambda x: torch.as_tensor(np.arange(2), device=x.device),
    ],
)
def test_the_stand_in_notices_a_round_trip(trip):
    with second_device() as trips:
        x = torch.ones(2, device=DEVICE) * torch.tensor(2)
        assert trips == []
        trip(x)
        assert trips != []


def test_the_stand_in_refuses_to_mix_devices():
    with second_device(), pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2, device=DEVICE) + torch.ones(2)


@pytest.mark.parametrize("name", SMALL)
@torch.no_grad()
def test_predicting_makes_no_round_trip_to_the_host(name):
    network, images = build_model(SMALL[name], 2).fold(), torch.rand(1, 1, 64, 96)
    wanted = network.predict(images)
    with second_device() as trips:
        network, images = network.to(DEVICE), images.to(DEVICE)
        trips.clear()
        found = network.predict(images)
        assert trips == []
        torch.testing.assert_close(found.scores.cpu(), wanted.scores)


@pytest.mark.parametrize("name", SMALL)
@torch.no_grad()
def test_predicting_traces_as_one_graph(name):
    network = build_model(SMALL[name], 2).fold()
    if name == "wheel":
        network.encoder = Runtime(CPU, "float32").place(network.encoder)  # With the scan's kernel.
    images = torch.rand(1, 1, 32, 64)
    traced = torch.compile(network.predict, fullgraph=True, backend="eager")
    torch.testing.assert_close(traced(images), network.predict(images))


def test_constants_are_made_once_and_outlive_the_mode_of_their_first_use():
    with FakeTensorMode():
        scan_orders(2, 13, CPU)
    with torch.inference_mode():
        orders = scan_orders(2, 13, CPU).orders
    assert type(orders) is torch.Tensor and not orders.is_inference()
    assert scan_orders(2, 13, CPU).orders is orders


def example(*boxes):
    pixels = np.random.default_rng(len(boxes)).random((64, 64), np.float32)
    labels = np.zeros(len(boxes), np.int64)
    return Example(pixels, np.reshape(boxes, (-1, 4)), labels, np.zeros_like(pixels))


@pytest.mark.parametrize(
    ("name", "recipe"), [("wheel", "default"), ("lmhd", "paper"), ("fcn", "default")]
)
@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_training_and_detecting_mix_no_devices(data, name, recipe):
    """Like Apple's GPUs, this device also lacks the `foreach` routines and float64."""
    options = TrainOptions(model=SMALL[name], recipe=recipe, batch=2)
    plan = make_plan(options, xrayprep.load(data).samples, on_cpu=False)
    batch = [example((8, 8, 30, 24), (40, 33, 42, 35)), example()]
    with second_device():
        trainer = Trainer(plan, ["pore"], Distributed(ELSEWHERE), fresh=False)
        before = [each.cpu() for each in trainer.network.parameters()]
        assert trainer.step(batch, 1, 0.0)
        after = [each.cpu() for each in trainer.network.parameters()]
        assert not all(map(torch.equal, before, after))
        trainer.restore({name: each.cpu() for name, each in trainer.state().items()})
        engine, image = TorchEngine(trainer.average, ELSEWHERE), batch[0].pixels[None]
        assert np.isfinite(engine.run(image[None])[0].boxes).all()
        assert engine.heat(image, lambda _: np.arange(1), "sharp").shape == (64, 64)


@pytest.fixture
def two_gpus(monkeypatch):
    """Return the calls that a process of `torchrun` makes, which go no further."""
    calls = []
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda number: calls.append(f"set {number}"))
    # Only the second computes in bfloat16.
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: (7 + gpu.index, 0))
    monkeypatch.setattr(
        torch, "zeros", lambda _, device: calls.append(f"open {device}") or torch.ones(1)
    )
    group = distributed.dist
    monkeypatch.setattr(group, "init_process_group", lambda backend, **_: calls.append(backend))
    monkeypatch.setattr(group, "destroy_process_group", lambda: None)
    monkeypatch.setattr(group, "get_rank", lambda: 3)
    monkeypatch.setattr(group, "get_world_size", lambda: 4)
    return calls


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_each_process_of_torchrun_opens_only_its_own_gpu(two_gpus, device, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    with join_processes(device, "auto") as place:
        assert place.runtime == Runtime(torch.device("cuda:1"), "bfloat16")
    assert two_gpus == ["set 1", "open cuda:1", "nccl"]


def test_more_processes_than_gpus_are_refused(two_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(UsageError, match="has 2 GPUs"), join_processes("auto", "auto"):
        pass
    assert two_gpus == []


def test_the_precision_is_chosen_for_the_gpu_that_is_named(two_gpus):
    chosen = [torch_engine.choose_runtime(f"cuda:{number}").precision for number in (0, 1)]
    assert chosen == ["float32", "bfloat16"]


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_float32_convolutions_are_exact_during_a_pass_on_cuda_and_only_then():
    convolutions = torch.backends.cudnn.conv
    with Runtime(torch.device("cuda"), "float32").autocast():
        assert convolutions.fp32_precision == "ieee"
    assert convolutions.fp32_precision == "tf32" and torch.backends.cudnn.allow_tf32
