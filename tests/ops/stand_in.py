"""Emulates a device like Apple's: it has no float64, and its tensors do not mix with the CPU's.

Importing this changes torch for the whole process, so tests do it in one of their own.
"""

import torch
from torch.utils import _pytree as tree
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
DEVICE, aten = torch.device("standin", 0), torch.ops.aten
_COPIES = aten._to_copy.default, aten.copy_.default
_INDEXING = aten.index.Tensor, aten.index_put_.default, aten.index_put.default  # by CPU tensors too


class Remote(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        if held.dtype == torch.float64:
            raise TypeError("the stand-in device has no float64")
        self = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        self.held = held
        return self

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return memo.setdefault(
            id(self), torch.nn.Parameter(twin, self.requires_grad) if is_parameter else twin
        )

    def tolist(self):
        return self.held.tolist()

    def numpy(self, *, force=False):
        return self.detach().cpu().numpy() if force else super().numpy()

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, value):
        torch._C.TensorBase.data.__set__(self, value)
        self.held = value.held

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def run(func, args, kwargs):
    tensors = [t for t in tree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    remote, target = any(isinstance(t, Remote) for t in tensors), kwargs.get("device")
    if not remote and (target is None or target.type != DEVICE.type):
        return func(*args, **kwargs)
    if func.namespace == "ucl_fast":  # our operators' own code must see the device
        with Factories():
            return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
    checked = [args[0], *args[2:3]] if func in _INDEXING else tensors
    local = [t for t in checked if not isinstance(t, Remote) and t.ndim]
    if remote and local and func not in _COPIES:
        raise RuntimeError(f"{func} got tensors on the CPU and on the stand-in device")
    plain, options = tree.tree_map_only(Remote, lambda t: t.held, (args, kwargs))
    result = func(*plain, **options | ({"device": torch.device("cpu")} if target else {}))
    if (target and target.type == "cpu") or (func in _COPIES[1:] and args[0].is_cpu):
        return result
    wrapped = tree.tree_map_only(torch.Tensor, Remote, result)
    return return_and_correct_aliasing(func, args, kwargs, wrapped) if remote else wrapped


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


class Generator(torch.Generator):
    """Draws on the CPU, and says that it is on the device."""

    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        self.place = torch.device(device)
        return self

    def __init__(self, device="cpu"):
        pass

    device = property(lambda self: self.place)


# torch.tensor goes round the mode.
_library = torch.library.Library("aten", "IMPL")
_library.impl(
    "empty_strided",
    lambda size, stride, dtype=None, **_: Remote(torch.empty_strided(size, stride, dtype=dtype)),
    "PrivateUse1",
)
_library.impl(
    "empty.memory_format",
    lambda size, dtype=None, **_: Remote(torch.empty(size, dtype=dtype)),
    "PrivateUse1",
)
_library.impl(
    "_copy_from", lambda source, to, _=False: (to.held.copy_(source), to)[1], "PrivateUse1"
)
torch.Generator = Generator
torch.autograd.set_multithreading_enabled(False)
Factories().__enter__()
