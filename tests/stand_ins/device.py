"""A torch device whose tensors hold CPU tensors, and which records all that happens on it."""

import collections
import contextlib
import dataclasses
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

_library = torch.library.Library("aten", "IMPL")
_records = []


@dataclasses.dataclass
class Record:
    operators: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    departures: list = dataclasses.field(default_factory=list)
    """Every tensor whose values went to the host."""
    uploads: int = 0
    waits: int = 0
    """The reads, the blocking uploads, and the operators whose result's size depends on values."""


@contextlib.contextmanager
def recording():
    _records.append(record := Record())
    try:
        yield record
    finally:
        _records.pop()


@contextlib.contextmanager
def activations_stay():
    """Masks, ids and plans may go to the host. A float that is not 0 or 1 is an activation."""
    with recording() as record:
        yield record
    for left in record.departures:
        is_mask = bool(((left == 0) | (left == 1)).all())
        assert is_mask or not left.is_floating_point(), "an activation left the device"


def indexes_by_mask(name, args):
    indexes = name in ("index", "index_put", "index_put_", "_index_put_impl_")
    return indexes and any(i is not None and i.dtype == torch.bool for i in args[1])


class DeviceTensor(torch.Tensor):
    kind = None
    kernels = {}  # noqa: RUF012
    """What runs in place of an operator, by its name. It gets the tensors on the CPU."""

    @staticmethod
    def __new__(cls, data, index=0):
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            data.shape,
            data.stride(),
            data.storage_offset(),
            dtype=data.dtype,
            device=f"{cls.kind}:{index}",
        )
        self.held = data
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"{type(self).__name__}({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def allow(cls, name, args):
        """Fail on an operator that this kind of device lacks or runs badly."""

    @classmethod
    def __torch_dispatch__(cls, operator, _, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = operator.overloadpacket.__name__
        if operator.namespace == "jaxpack":
            # The bridge's own operators must see the device, as they would see a real one.
            return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        cls.allow(name, args)
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        if name not in ("copy_", "_to_copy"):
            devices = {x.device for x in tensors if x.ndim or isinstance(x, cls)}
            assert len(devices) == 1, f"{name} mixes tensors on {devices}"
        target = torch.device(
            kwargs.get("device") or next(x for x in tensors if not x.is_cpu).device
        )
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        for record in _records:
            _note(record, name, args, target)
        held_args, held_kwargs = tree_map(lambda x: getattr(x, "held", x), (args, kwargs))
        result = cls.kernels.get(name, operator)(*held_args, **held_kwargs)
        if operator._schema.is_mutable and name.endswith("_"):
            return args[0]
        if target.type == "cpu":
            return result
        # A view of an ordinary tensor is an ordinary tensor, even in inference mode.
        inference = (
            args[0].is_inference() if operator.is_view else torch.is_inference_mode_enabled()
        )
        with torch.inference_mode(inference):
            result = tree_map(
                lambda x: cls(x, target.index or 0) if torch.is_tensor(x) else x, result
            )
        if operator.is_view:
            for view in tree_leaves(result):
                _share_storage(view, args[0])
        return result


def _share_storage(view, base):
    view.untyped_storage = base.untyped_storage


def _note(record, name, args, target):
    record.operators[name] += 1
    if name == "copy_" and args[1].is_cpu:
        record.uploads += 1
        record.waits += not (len(args) > 2 and args[2])
    elif name == "copy_" and args[0].is_cpu:
        record.departures.append(args[1].held)
        record.waits += 1
    elif (name == "_to_copy" and target.type == "cpu") or name == "_local_scalar_dense":
        record.departures.append(args[0].held)
        record.waits += 1
    elif name in ("nonzero", "masked_select", "equal") or indexes_by_mask(name, args):
        record.waits += 1


class _Module(torch.utils.backend_registration._DummyBackendModule):
    """The device draws its random numbers from the CPU's generator."""

    def device(self, _):
        return contextlib.nullcontext()

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")


def install(tensor_type, **functions):
    """`functions` join the device's module, `torch.<kind>`."""
    module = _Module()
    vars(module).update(functions)
    registration = torch.utils.backend_registration
    registration._setup_privateuseone_for_python_backend(tensor_type.kind, module)
    torch.autograd.set_multithreading_enabled(False)
    mock.patch.object(torch, "Generator", _Generator).start()

    def factory(make):
        def kernel(*args, dtype=None, device=None, **_):
            return tensor_type(make(*args, dtype=dtype), device.index or 0)

        return kernel

    def copy_from(source, destination, non_blocking=False):
        for record in _records:
            _note(record, "copy_", (destination, source, non_blocking), destination.device)
        getattr(destination, "held", destination).copy_(getattr(source, "held", source))
        return destination

    for name, kernel in {
        "empty.memory_format": factory(torch.empty),
        "empty_strided": factory(torch.empty_strided),
        "arange.start_step": factory(torch.arange),
        "arange.start": factory(torch.arange),
        "arange": factory(torch.arange),
        "_copy_from": copy_from,
    }.items():
        _library.impl(name, kernel, "PrivateUse1")
