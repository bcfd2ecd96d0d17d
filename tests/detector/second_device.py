"""A stand-in for a GPU: tensors that claim another device, and compute on the CPU.

Torch's own fake tensors hold no values, so a loss that matches boxes cannot run on them.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")

aten = torch.ops.aten
_COPIES = (aten._to_copy.default, aten.copy_.default)
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class OnDevice(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        assert values.dtype != torch.float64, "Apple's GPUs have no float64"
        layout = values.shape, values.stride(), values.storage_offset()
        made = Tensor._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        made.held = values
        return made

    def __repr__(self):
        return f"OnDevice({self.held})"

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        raise RuntimeError("the device is there only within `second_device()`")


class _Operations(TorchDispatchMode):
    """Runs each operation on the values, by CUDA's rules for what may meet."""

    def __init__(self, trips):
        super().__init__()
        self.trips = trips

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        given = any(isinstance(each, OnDevice) for each in tensors)
        wanted = kwargs["device"] == DEVICE if kwargs.get("device") else given
        if not (given or wanted):
            return operation(*args, **kwargs)
        from_host = [each for each in tensors if not isinstance(each, OnDevice) and each.ndim]
        if from_host or (operation in _COPIES and given != wanted):
            host_indices = operation in _INDEXING and isinstance(args[0], OnDevice)
            assert operation in _COPIES or host_indices, f"{operation} mixes devices"
            self.trips.append(str(operation))
        elif _waits(operation, args):
            self.trips.append(str(operation))
        values, options = tree_map_only(OnDevice, lambda each: each.held, (args, kwargs))
        out = operation(*values, **options | ({"device": "cpu"} if options.get("device") else {}))
        if not wanted or (operation._schema.is_mutable and isinstance(args[0], list)):
            return out
        out = tree_map_only(Tensor, OnDevice, out)
        return return_and_correct_aliasing(operation, args, kwargs, out) if given else out


def _waits(operation, args):
    """Tell whether the host needs values from the device to go on."""
    if operation in _INDEXING:
        return any(each is not None and each.dtype == torch.bool for each in args[1])
    return bool(_WAITS & set(operation.tags))


class _HostData(TorchFunctionMode):
    """Spells out the copies that torch skips for the meta device, or refuses for a subclass."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is Tensor.new_tensor:
            kwargs = {"dtype": args[0].dtype, "device": args[0].device} | kwargs
            function, args = torch.tensor, args[1:]
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if function is Tensor.tolist:
            return args[0].cpu().tolist()
        return function(*args, **kwargs)


@contextmanager
def second_device():
    """Make `DEVICE` compute. Yield a list that gets each copy to or from it, and each wait."""
    trips = []
    # In inference mode, operations would arrive here before torch has broken them down.
    with patch.object(torch, "inference_mode", torch.no_grad), _HostData(), _Operations(trips):
        yield trips
