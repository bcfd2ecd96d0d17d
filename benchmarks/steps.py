"""A network's step and its timing, alike for all contenders. It needs only torch."""

import statistics
import time

import torch

CLASSES = 6


def clock():
    """Return CPU time on one thread, which a busy machine does not disturb; else wall time."""
    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


@torch.no_grad()
def fit_norms(model, run):
    """Give random weights statistics that keep their activations clear of denormal numbers."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.train()
    run(torch.rand(2, 3, 256, 256))
    model.eval()


def random_truth(batch):
    """Return classes and cxcywh boxes for each image: one to four of them."""
    counts = [1 + index % 4 for index in range(batch)]
    return [(torch.randint(CLASSES, (n,)), 0.2 + 0.4 * torch.rand(n, 4)) for n in counts]


def inference_step(predict, autocast):
    def step():
        with torch.inference_mode(), autocast():
            predict()

    return step


def training_step(model, loss, autocast):
    optimiser = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True)

    def step():
        with autocast():
            total = loss()
        total.backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def median_seconds(step, device, runs):
    """Time a step to the end of its work on the device, after a quarter as many to warm up."""
    times = []
    for _ in range(runs + max(1, runs // 4)):
        start = time.perf_counter()
        step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[-runs:])
