"""One network under training: its optimisers, the average of its weights, and a single step."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from xrayprep_detector.backends.torch_engine import Runtime
from xrayprep_detector.models import Network, Target, build_model
from xrayprep_detector.models.pretrained import TimmBackbone
from xrayprep_detector.training.batches import Example
from xrayprep_detector.training.distributed import Distributed
from xrayprep_detector.training.first_weights import load_first_weights
from xrayprep_detector.training.muon import Muon, suits_muon
from xrayprep_detector.training.settings import TrainingPlan
from xrayprep_detector.training.tensors import TorchDataset, to_tensors


class Trainer:
    """A network and all that changes as it learns.

    Attributes:
        network: The weights that the optimisers move.
        average: Their running average, which is what gets validated and saved.
    """

    def __init__(
        self, plan: TrainingPlan, classes: Sequence[str], distributed: Distributed, *, fresh: bool
    ) -> None:
        self._plan = plan
        self._distributed = distributed
        _seed(distributed.runtime.device, plan.seed)
        network = build_model(plan.config, len(classes)).train()
        if fresh:
            load_first_weights(network, classes, plan.options)
        if isinstance(network.backbone, TimmBackbone) and plan.config.pretrained:
            for layer in network.backbone.early_layers(plan.recipe.optimiser.frozen_stride):
                layer.requires_grad_(False).eval()
        self.network = distributed.runtime.place(network)
        self.average = copy.deepcopy(self.network).eval().requires_grad_(False)
        self._optimisers = _optimisers(self.network, plan, distributed.runtime)
        self._parameters = list(self.network.parameters())
        self._buffers = list(self.network.buffers())
        self._spare_buffers = [each.clone() for each in self._buffers]
        self._live, self._averaged = _floats(self.network), _floats(self.average)
        self._forward: nn.Module = self.network
        if distributed.world_size > 1:
            # Some of timm's networks keep layers beyond the last map that is asked of them.
            spare = bool(plan.config.pretrained)
            self._forward = DistributedDataParallel(self.network, find_unused_parameters=spare)

    def rate(self, step: int, progress: float) -> float:
        """Return the learning rate of a step, counted from 1."""
        recipe = self._plan.recipe
        return recipe.optimiser.learning_rate * recipe.schedule.rate(step, progress)

    def step(self, batch: Sequence[Example], step: int, progress: float) -> dict[str, float] | None:
        """Learn from a batch and return its loss terms.

        If the loss or the gradient is not finite in any process, all return None, and leave
        the weights, the norms' statistics, the optimisers and the average as they were. Any
        gradients that were waiting for an update are dropped.
        """
        recipe, distributed = self._plan.recipe, self._distributed
        seeds = np.random.SeedSequence([self._plan.seed, step, distributed.rank])
        _seed(distributed.runtime.device, int(seeds.generate_state(1)[0]))
        torch._foreach_copy_(self._spare_buffers, self._buffers)
        with distributed.runtime.autocast():
            terms: dict[str, Tensor] = self._forward(*_tensors(batch, distributed.runtime.device))
        losses = torch.stack(list(terms.values()))
        scale = self._plan.batch if recipe.optimiser.summed_images else 1
        (scale * losses.sum()).backward()  # type: ignore[no-untyped-call]
        losses = distributed.mean(losses.detach())
        warmth = recipe.schedule.warmth(step, progress)
        batches = round(1 + warmth * (_batches_per_update(self._plan) - 1))
        due, total = step % batches == 0, losses.sum()
        if due:
            total += nn.utils.clip_grad_norm_(self._parameters, recipe.optimiser.clip)
        finite = bool(total.isfinite())
        if not finite:
            torch._foreach_copy_(self._buffers, self._spare_buffers)
        elif due:
            self._update(self.rate(step, progress), warmth, recipe.schedule.decay(step // batches))
        if due or not finite:
            for parameter in self._parameters:
                parameter.grad = None
        return dict(zip(terms, losses.tolist(), strict=True)) if finite else None

    def _update(self, rate: float, warmth: float, decay: float) -> None:
        settings, cold = self._plan.recipe.optimiser, 1 - warmth
        head_start = cold * settings.first_bias_rate * settings.learning_rate
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = rate * group.get("share", 1) + head_start * group.get("biases", False)
                if settings.kind == "sgd":
                    group["momentum"] = cold * settings.first_momentum + warmth * settings.betas[0]
            optimiser.step()
        torch._foreach_lerp_(self._averaged, self._live, 1 - decay)

    def state(self) -> dict[str, Tensor]:
        """Return every tensor that `restore` needs."""
        tensors = prefixed("network", self.network.state_dict())
        tensors |= prefixed("average", self.average.state_dict())
        for name, parameter in self.network.named_parameters():
            if parameter.grad is not None:
                tensors[f"gradient/{name}"] = parameter.grad
            for optimiser in self._optimisers:
                tensors |= prefixed(f"optimiser/{name}", optimiser.state.get(parameter, {}))
        return tensors

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Go back to a `state`."""
        self.network.load_state_dict(under("network", tensors))
        self.average.load_state_dict(under("average", tensors))
        for name, gradient in under("gradient", tensors).items():
            waiting = self.network.get_parameter(name)
            waiting.grad = torch.empty_like(waiting).copy_(gradient)
        names = {parameter: name for name, parameter in self.network.named_parameters()}
        for optimiser in self._optimisers:
            for parameter in (each for group in optimiser.param_groups for each in group["params"]):
                # A fused update needs its state in the memory layout of the parameter.
                optimiser.state[parameter] = {
                    key: torch.empty_like(parameter).copy_(value)
                    if value.shape == parameter.shape
                    else value.to(parameter.device, copy=True)
                    for key, value in under(f"optimiser/{names[parameter]}", tensors).items()
                }


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return tensors under names that start with `prefix/`."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return what `prefixed` was given."""
    start = f"{prefix}/"
    return {name[len(start) :]: each for name, each in tensors.items() if name.startswith(start)}


def _floats(network: Network) -> list[Tensor]:
    return [each for each in network.state_dict().values() if each.is_floating_point()]


def _seed(device: torch.device, seed: int) -> None:
    if device.type == "cpu":
        # `manual_seed` also queues a call, with its traceback, for each absent accelerator.
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)


def _tensors(batch: Sequence[Example], device: torch.device) -> tuple[Tensor, list[Target]]:
    images, targets = TorchDataset.collate([to_tensors(each) for each in batch])
    # The losses read each mask several times. Labels and boxes they gather first, and copy once.
    return images.to(device), [
        each if each.mask is None else each._replace(mask=each.mask.to(device)) for each in targets
    ]


def _batches_per_update(plan: TrainingPlan) -> int:
    return max(1, round((plan.recipe.optimiser.summed_images or 0) / plan.batch))


def _optimisers(
    network: Network, plan: TrainingPlan, runtime: Runtime
) -> list[torch.optim.Optimizer]:
    settings = plan.recipe.optimiser
    rate, decay = settings.learning_rate, settings.weight_decay
    if settings.summed_images:
        # The decay keeps its proportion to a sum over somewhat more or fewer images.
        decay *= plan.batch * _batches_per_update(plan) / settings.summed_images
    matrices: list[nn.Parameter] = []
    others: dict[tuple[bool, bool, float], list[nn.Parameter]] = defaultdict(list)
    biases = {each for name, each in network.named_parameters() if name.endswith(".bias")}
    backbone = network.backbone
    published = set()
    if isinstance(backbone, TimmBackbone) and plan.config.pretrained:
        published = set(backbone.features.parameters())
    for group in network.parameter_groups():
        decays = group.decay or (settings.decay_biases and group.kind == "bias")
        for parameter in group.parameters:
            share = settings.pretrained_share if parameter in published else 1
            by_muon = settings.kind == "muon" and group.decay and suits_muon(parameter)
            by_muon &= parameter not in published
            (matrices if by_muon else others[decays, parameter in biases, share]).append(parameter)
    groups = [
        {"params": members, "weight_decay": decay * decays, "biases": are_biases, "share": share}
        for (decays, are_biases, share), members in others.items()
    ]
    if settings.kind == "sgd":
        return [torch.optim.SGD(groups, rate, settings.betas[0], nesterov=True)]
    fused = runtime.device.type in ("cpu", "cuda")
    adamw = torch.optim.AdamW(groups, rate, settings.betas, fused=fused)
    if not matrices:
        return [adamw]
    dtype = torch.bfloat16 if runtime.precision == "bfloat16" else torch.float32
    muon = Muon(matrices, lr=rate, momentum=settings.betas[0], weight_decay=decay, dtype=dtype)
    return [adamw, muon]
