"""A stand-in for a GPU. It computes on the CPU, but refuses what a GPU refuses, and notes where the host would wait.

With the environment variable STAND_IN_FOR=MPS, it also refuses what is known to fail on the GPU of a Mac.
torch cannot forget a device, so `install` is for a process of its own.
"""

import os
import traceback
from collections import Counter
from contextlib import closing
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import vega
from vega.datasets import tensors

aten = torch.ops.aten
NAME = "standin"
PACKAGE = Path(vega.__file__).parent
FACTORIES = """empty.memory_format empty_strided arange arange.start arange.start_step eye eye.m linspace randperm
    scalar_tensor"""
# The host needs their values, or the size of their result depends on values.
WAITING = """_local_scalar_dense equal allclose nonzero masked_select _unique2 unique_dim unique_consecutive bincount
    repeat_interleave"""
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
PINNING = ("send", "to_device")  # our functions that copy to a real GPU without waiting


class Watch:
    """What has happened on the device. A wait counts from the end of an epoch's first step to the end of its last."""

    steps, waits, is_mid_epoch = 0, Counter(), False


def note_wait(is_upload=False):
    if Watch.is_mid_epoch:
        ours = [frame for frame in traceback.extract_stack() if Path(frame.filename).is_relative_to(PACKAGE)]
        if not (is_upload and any(frame.name in PINNING for frame in ours)):
            Watch.waits[f"{Path(ours[-1].filename).relative_to(PACKAGE)}:{ours[-1].lineno}" if ours else "?"] += 1


class OnDevice(torch.Tensor):
    """A tensor on the device, whose values are in the CPU tensor `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if tensors.MPS == NAME and (host.dtype == torch.float64 or host.is_complex()):
            raise TypeError(f"MPS has no {host.dtype}")
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=torch.device(NAME, 0), **layout)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return compute(operation, args, kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch._C.TensorBase.data.__set__(self, other)
        self.host = other.host

    def tolist(self):
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __repr__(self):
        return f"OnDevice({self.host})"


def compute(operation, args, kwargs):
    name = operation.overloadpacket.__name__
    stays = kwargs.get("device") is None or kwargs["device"].type == NAME
    check(name, args, kwargs, stays)
    leaves = tree_leaves((args, kwargs))
    given = {id(getattr(leaf, "host", leaf)): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}
    args, kwargs = tree_map_only(OnDevice, lambda tensor: tensor.host, (args, kwargs))
    result = operation(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))

    def placed(host):
        if operation._schema.is_mutable and (changed := given.get(id(host))) is not None:
            if (changed.shape, changed.stride()) != (host.shape, host.stride()):
                with torch.no_grad():
                    changed.data = OnDevice(host)
            return changed
        return OnDevice(host) if stays else host

    return tree_map_only(torch.Tensor, placed, result)


def check(name, args, kwargs, stays):
    """Raise as CUDA does for a tensor or a generator that was left on the CPU, and note a wait."""
    leaves = tree_leaves((args, kwargs))
    left = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and not isinstance(leaf, OnDevice) and leaf.dim()]
    is_wrong_on_mps = name == "native_batch_norm_backward" and not args[1].is_contiguous()
    if tensors.MPS == NAME and (is_wrong_on_mps or name == "grid_sampler_2d"):
        raise RuntimeError(f"{name} would fail or go wrong on MPS")
    if name in ("copy_", "_copy_from"):
        source, target = args[:2] if name == "_copy_from" else (args[1], args[0])
        is_asynchronous = isinstance(target, OnDevice) and (isinstance(source, OnDevice) or any(args[2:]))
        if not is_asynchronous:
            note_wait(is_upload=isinstance(target, OnDevice))
    elif name in INDEXING and isinstance(args[0], OnDevice) and all(map(is_placed, args[2:3])):
        if left or any(index is not None and index.dtype == torch.bool for index in args[1]):
            note_wait()
    elif left or any(isinstance(leaf, torch.Generator) for leaf in leaves):
        raise RuntimeError(f"expected all tensors to be on the same device, but {name} got {NAME} and cpu")
    elif name in WAITING.split() or (name == "_to_copy" and not stays):
        note_wait()


def is_placed(tensor):
    return isinstance(tensor, OnDevice) or not tensor.dim()


def copy_from(source, target, non_blocking=False):
    check("_copy_from", (source, target, non_blocking), {}, stays=True)
    getattr(target, "host", target).copy_(getattr(source, "host", source))
    return target


def install():
    """Register the device with torch, and have every trial run on it, in this process."""
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    from vega.execution import placement
    from vega.execution.worker import InlineExecutor, JobRunner
    from vega.trainer.engines.torch import device
    from vega.trainer.learner import Learner

    _setup_privateuseone_for_python_backend(NAME)
    getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.bfloat16]
    library, fallbacks = install.libraries = [torch.library.Library(space, "IMPL") for space in ("aten", "_")]
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    library.impl("_copy_from", copy_from, "PrivateUse1")
    for factory in FACTORIES.split():
        name, _, overload = factory.partition(".")
        made_by = getattr(getattr(aten, name), overload or "default")
        library.impl(factory, lambda *args, made_by=made_by, **kwargs: compute(made_by, args, kwargs), "PrivateUse1")

    def train_batch(learner, raw, index, count, train=Learner.train_batch):
        Watch.is_mid_epoch = index > 0
        loss = train(learner, raw, index, count)
        Watch.steps += isinstance(loss, OnDevice)
        Watch.is_mid_epoch = index + 1 < count and not learner.assignment.pacer.finished
        return loss

    Learner.train_batch = train_batch
    device.choose_device = lambda category: torch.device(NAME, 0)
    placement._open_pool = lambda _, step_plan: closing(InlineExecutor(JobRunner(step_plan.setup)))


def watched(folder, environment, function, *arguments, **options):
    """Call a function in a folder. Return the steps that it trained on the device, and the places where it waited."""
    os.chdir(folder)
    os.environ.update(environment)
    tensors.MPS = NAME if environment.get("STAND_IN_FOR") == "MPS" else "mps"
    Watch.steps, Watch.waits, Watch.is_mid_epoch = 0, Counter(), False
    function(*arguments, **options)
    return Watch.steps, dict(Watch.waits)
