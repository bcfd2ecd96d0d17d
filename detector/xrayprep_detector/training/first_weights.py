"""The weights that a run starts from: random, a published backbone's, or a trained model's."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from xrayprep_detector.checkpoints.weights import read_checkpoint
from xrayprep_detector.models import Network, build_model
from xrayprep_detector.models.pretrained import TimmBackbone
from xrayprep_detector.training.settings import TrainOptions


def load_first_weights(network: Network, classes: Sequence[str], options: TrainOptions) -> None:
    """Replace a new network's random weights by those that the options name, if any."""
    if options.weights:
        _inherit(network, classes, options.weights)
    elif options.pretrained:
        assert isinstance(network.backbone, TimmBackbone)
        network.backbone.load(options.pretrained, options.pretrained_file)


def _inherit(network: Network, classes: Sequence[str], path: str) -> None:
    """Take a checkpoint's weights. A class keeps its outputs by name; a new one starts afresh."""
    card, earlier = read_checkpoint(path)
    weights = network.state_dict()
    with torch.random.fork_rng(devices=[]):
        one_more = build_model(network.config, len(classes) + 1).state_dict()
    rows = [
        (at, card.classes.index(name)) for at, name in enumerate(classes) if name in card.classes
    ]
    for name, tensor in weights.items():
        if name not in earlier:
            continue
        before = earlier[name]
        if tensor.shape == before.shape == one_more[name].shape:
            tensor.copy_(before)
        elif tensor.shape[1:] == before.shape[1:] and len(one_more[name]) == len(tensor) + 1:
            for new, old in rows:
                tensor[new] = before[old]
