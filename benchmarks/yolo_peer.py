"""Time YOLO11s for `gpu.py`, and print the seconds of an inference and of a training step.

Ultralytics is AGPL, so this runs in an environment of its own. The weights are random.
"""

import sys
from functools import partial

import torch
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

from steps import CLASSES, fit_norms, inference_step, median_seconds, random_truth, training_step


def make_step(mode, device, precision, size, batch):
    model = DetectionModel("yolo11s.yaml", nc=CLASSES, verbose=False).eval()
    fit_norms(model, model)
    if mode == "infer":
        model.fuse(verbose=False)
    model.to(device, memory_format=torch.channels_last)
    images = torch.rand(batch, 3, size, size).to(device, memory_format=torch.channels_last)
    autocast = partial(torch.autocast, device.type, torch.bfloat16, precision == "bfloat16")
    if mode == "infer":
        return inference_step(partial(model, images), autocast)
    model.args = get_cfg()  # The weights of its loss terms.
    classes, boxes = zip(*random_truth(batch), strict=True)
    labelled = {
        "img": images,
        "batch_idx": torch.cat([torch.full_like(each, at) for at, each in enumerate(classes)]),
        "cls": torch.cat(classes),
        "bboxes": torch.cat(boxes),
    }
    return training_step(model, lambda: model.loss(labelled)[0].sum(), autocast)


def main(device, precision, *numbers):
    size, batch, runs, threads = map(int, numbers)
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    torch.backends.cudnn.allow_tf32 = False  # As for the others.
    device = torch.device(device)
    steps = (make_step(m, device, precision, size, n) for m, n in (("infer", 1), ("train", batch)))
    print(*(median_seconds(step, device, runs) for step in steps))


if __name__ == "__main__":
    main(*sys.argv[1:])
