"""Labelled images as the tensors that a network takes, also for a training loop of one's own."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import torch.utils.data
from torch import Tensor

from xrayprep.dataset import Dataset
from xrayprep.errors import InputError, counted
from xrayprep.formats import ReadOptions, Src
from xrayprep.loading import load
from xrayprep_detector.checkpoints.input_settings import Preprocessing
from xrayprep_detector.inference.images import load_image
from xrayprep_detector.inference.preprocessing import network_inputs, preprocessing_for
from xrayprep_detector.inference.tiling import views_of
from xrayprep_detector.models import Target
from xrayprep_detector.models.boxes import xyxy_to_cxcywh
from xrayprep_detector.training.batches import Example
from xrayprep_detector.training.framing import whole_images
from xrayprep_detector.training.labels import labels_of
from xrayprep_detector.training.settings import check_image_size


class TorchDataset(torch.utils.data.Dataset[tuple[Tensor, Target]]):
    """Pairs of an image, float32 (1, H, W) from 0 to 1, and its `Target`. H and W never vary.

    Attributes:
        samples: The labelled images, in the order of the items.
        classes: The name of each class index.
    """

    def __init__(self, dataset: Dataset, preprocessing: Preprocessing) -> None:
        self.samples, self.classes = dataset.samples, dataset.classes
        self._encoding, self._preprocessing = dataset.encoding, preprocessing

    def __repr__(self) -> str:
        width, height = self._preprocessing.canvas
        return f"<TorchDataset: {counted(len(self), 'image')} of {width}×{height}>"

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        sample, preprocessing = self.samples[index], self._preprocessing
        image = load_image(sample, preprocessing, self._encoding).prepared
        [pixels] = network_inputs(image, views_of(image.original, preprocessing))
        known = labels_of(image, sample, self.classes)
        mask = known.mask(preprocessing.canvas)
        return to_tensors(Example(pixels[0], known.boxes, known.classes, mask))

    @staticmethod
    def collate(items: Sequence[tuple[Tensor, Target]]) -> tuple[Tensor, list[Target]]:
        """Return images (B, 1, H, W) and their targets; give this as a loader's `collate_fn`."""
        return torch.stack([image for image, _ in items]), [target for _, target in items]


def torch_dataset(
    source: Src, split: str | None = None, *, image_size: int = 640, read: ReadOptions | None = None
) -> TorchDataset:
    """Return a source's labelled images for a `DataLoader`, without augmentation.

    Each is read when it is asked for, windowed as `train` would, scaled with its aspect ratio
    kept, and padded at the right and the bottom. Unlabelled images and crowds are left out.

    Example:
        ```python
        data = torch_dataset("data", "train", image_size=256)
        for images, targets in DataLoader(data, batch_size=8, collate_fn=data.collate):
            losses = network.loss(images, targets)
        ```

    Args:
        source: Labelled images in any format, or a `Dataset`.
        split: `train`, `val` or `test`; by default every image.
        image_size: The long side of each image, a multiple of 32.
        read: How to read the source.

    Raises:
        InputError: The source is bad, mixes recipes, or has no such image.
        UsageError: The size is not one that a network takes.
    """
    check_image_size(image_size)
    dataset = load(source, read).filter(lambda sample: sample.labelled, split=split)
    if not dataset.samples:
        raise InputError(f"{dataset.root}: no labelled image" + (f" in {split}" if split else ""))
    canvas = whole_images(dataset.samples, image_size).canvas
    return TorchDataset(dataset, preprocessing_for(dataset.samples, canvas))


def to_tensors(example: Example) -> tuple[Tensor, Target]:
    """Return an example as one item of a `TorchDataset`."""
    pixels, boxes, labels, mask = example
    corners = torch.from_numpy(boxes / np.tile(pixels.shape[::-1], 2)).float()
    target = Target(torch.from_numpy(labels), xyxy_to_cxcywh(corners), torch.from_numpy(mask))
    return torch.from_numpy(pixels[None]), target
