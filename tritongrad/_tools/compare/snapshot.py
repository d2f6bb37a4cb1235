"""A record of everything that a step can reach, from which it is all put back in place.

The walk follows containers, attributes and closures anywhere, and globals and class attributes in the user's own code.
It stays out of a library's globals and of objects that front a file or a thread, which cannot go back with the rest.
"""

import array
import ast
import contextlib
import dis
import functools
import gc
import inspect
import io
import itertools
import operator
import random
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from tritongrad._torch.engine import tensor_hooks

_ATOMS = {type(None), bool, int, float, complex, str, bytes, *weakref.ProxyTypes}
_NOT_THE_USERS = {*sys.stdlib_module_names, "numpy", "torch", "triton", "tritongrad"}
_PLAIN_DATA = {"argparse", "builtins", "collections", "functools", "types"}
_HANDLES = {"_io", "_thread", "asyncio", "concurrent", "multiprocessing", "queue", "socket", "threading"}
_CONTAINERS = OrderedDict, dict, weakref.WeakKeyDictionary, weakref.WeakValueDictionary, list, deque, set
_MEMOIZED = type(functools.cache(id))
_FUNCTION_FIELDS = [vars(types.FunctionType)[name] for name in ("__closure__", "__defaults__", "__kwdefaults__")]


def _package(owner: object) -> str:
    return str(getattr(owner, "__module__", "")).partition(".")[0]


def _attributes(obj: object) -> dict[str, Any] | None:
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(obj, "__dict__")
    return None


def _globals_named(code: types.CodeType) -> Iterator[tuple[str, str]]:
    yield from ((each.opname, each.argval) for each in dis.get_instructions(code) if each.opcode in dis.hasname)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _globals_named(inner)


class _Unrepeatable:
    """Takes the place of an iterator that cannot be rewound, so that the loss uses up none of its items."""

    def __iter__(self) -> "_Unrepeatable":
        return self

    def __next__(self, *_: object) -> None:
        raise ValueError(
            "compare() calls the loss many times, which would use up an iterator that it cannot rewind. "
            "Take one batch beforehand, and let the loss use only that."
        )

    send = __next__


def _stand_in(iterator: object) -> object:
    if type(iterator) is itertools.count:  # its repr is the only way to read it without advancing it
        with contextlib.suppress(ValueError):
            return itertools.count(*ast.literal_eval(repr(iterator).removeprefix("count").replace(")", ",)")))
    return _Unrepeatable()


def _memory_of(x: Tensor) -> Tensor | None:
    """The bytes that x spans. Writing these works for any dtype and strides, and does not count as a write to x."""
    with contextlib.suppress(RuntimeError):  # a wrapper has no memory, and its attributes hold the tensors that do
        storage, start = x.untyped_storage(), int(x.storage_offset()) * x.itemsize
        span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        if storage.data_ptr():
            everything = torch.empty(0, dtype=torch.uint8, device=x.device).set_(storage)
            return everything[start : start + span * x.itemsize * bool(x.numel())]
    return None


def _tensor_restorer(x: Tensor) -> Callable[[], None]:
    data, was_leaf, required_grad = x.data, x.is_leaf, x.requires_grad
    if x.is_sparse:  # its memory cannot be reached until it is coalesced, which makes a copy
        clone = data.clone()
        return lambda: None if _entries(x) == _entries(clone) else setattr(x, "data", clone.clone())
    memory = _memory_of(data if x.layout == torch.strided else data.values())
    copy = None if memory is None else memory.to("cpu", copy=True)

    def restore() -> None:
        if was_leaf and (not x.is_leaf or x.requires_grad != required_grad):
            with contextlib.suppress(RuntimeError):  # a view cannot leave a graph
                x.detach_().requires_grad_(required_grad)
        if memory is not None and copy is not None and not torch.equal(memory.cpu(), copy):
            memory.copy_(copy)
        if x.layout == torch.strided and not x.is_nested and (memory is not None or not data.numel()):
            x.data = data

    return restore


def _entries(sparse: Tensor) -> list[bytes]:
    sparse = sparse.detach().cpu().coalesce()
    return [part.flatten().view(torch.uint8).numpy().tobytes() for part in (sparse.indices(), sparse.values())]


class Snapshot:
    """Leaving the context restores all that was added. Until then, the tensors' own gradients are set aside."""

    def __init__(self, loss: Callable[[], Tensor]) -> None:
        self.devices: list[torch.device] = []
        self.leaves: list[Tensor] = []
        self._own_package = _package(loss)
        self._seen: dict[int, object] = {}
        self._rewinds: list[Callable[[], object]] = []
        self._generators: list[Callable[[], object]] = []
        self._exit = contextlib.ExitStack()
        for module in (random, numpy.random):
            self._keep_generator(module)
        self.add(torch.default_generator, *torch.cuda.default_generators)

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._exit:
            self.rewind()

    def __contains__(self, obj: object) -> bool:
        return id(obj) in self._seen

    def rewind(self) -> None:
        # The earliest record is applied last, since a later one may have seen the same memory after a write.
        with contextlib.ExitStack() as stack:
            for undo in (*self._generators, *self._rewinds):
                stack.callback(undo)

    def rewind_generators(self) -> None:
        for undo in reversed(self._generators):
            undo()

    def add(self, *roots: object) -> None:
        waiting = list(roots)
        while waiting:
            if type(obj := waiting.pop()) not in _ATOMS and obj not in self:
                self._seen[id(obj)] = obj
                waiting += self._visit(obj)

    def _is_users(self, module: str) -> bool:
        package, file = module.partition(".")[0], (_attributes(sys.modules.get(module)) or {}).get("__file__")
        return package not in _NOT_THE_USERS and (package == self._own_package or "-packages" not in str(file))

    def _is_opaque(self, obj: object) -> bool:
        """Whether the attributes are a library's machinery, such as a compiler's or those of a queue."""
        module, package = str(type(obj).__module__), _package(type(obj))
        if issubclass(type(obj), (torch.nn.Module, Tensor)) or self._is_users(module):
            return False
        if package in sys.stdlib_module_names:
            return package not in _PLAIN_DATA
        held = {_package(type(value)) for value in (_attributes(obj) or {}).values()}
        return module.startswith(("_", "torch._", "triton.")) or bool(held & _HANDLES)

    def _is_one_shot(self, obj: object) -> bool:
        if type(obj) in _ATOMS or not issubclass(type(obj), Iterator) or issubclass(type(obj), io.IOBase):
            return False
        return self._is_opaque(obj) or (_attributes(obj) is None and not self._is_users(type(obj).__module__))

    def _visit(self, obj: Any) -> Iterator[object]:
        """Record the object, and yield those that it refers to."""
        cls = type(obj)
        if self._is_one_shot(obj):  # its holder is immutable, so nothing could take its place
            next(_Unrepeatable())
        if issubclass(cls, type):
            if self._is_users(str(obj.__module__)):
                yield from obj.__bases__
                yield from self._keep_names(obj, vars(obj), None)
        elif issubclass(cls, types.ModuleType):
            if self._is_users(vars(obj).get("__name__", "")):
                yield from self._keep_names(None, vars(obj), [name for name in vars(obj) if name[:2] != "__"])
        elif cls is types.FunctionType:
            yield vars(obj)
            yield from self._keep_fields(obj, _FUNCTION_FIELDS)
            if self._is_users(obj.__globals__.get("__name__", "")):
                named = list(_globals_named(obj.__code__))
                yield from (sys.modules.get(name) for op, name in named if op == "IMPORT_NAME")
                yield from self._keep_names(None, obj.__globals__, {name for op, name in named if "_GLOBAL" in op})
        else:
            yield from self._keep_contents(obj)
            if cls not in (dict, list, tuple) and not self._is_opaque(obj):  # a data set has millions of those
                fields = (field for base in cls.__mro__ for field in vars(base).values())
                yield from self._keep_fields(obj, filter(inspect.ismemberdescriptor, fields))
                yield from (cls, _attributes(obj))

    def _keep_contents(self, obj: Any) -> Iterable[object]:
        cls = type(obj)
        # The base class's methods are used, since a subclass may forbid writes or give them side effects.
        base: Any = next((each for each in _CONTAINERS if issubclass(cls, each)), None)

        def refill(items: list[Any]) -> None:
            base.clear(obj)
            if issubclass(base, Mapping):
                for key, value in zip(items[::2], items[1::2], strict=True):
                    base.__setitem__(obj, key, value)
            else:
                (set.update if base is set else base.extend)(obj, items)

        if base and issubclass(base, Mapping):
            return self._keep(lambda: list(itertools.chain.from_iterable(base.items(obj))), refill)
        if base:
            return self._keep(lambda: list(base.__iter__(obj)), refill)
        if issubclass(cls, (tuple, frozenset)):
            return obj
        if cls is types.CellType:
            return self._keep_fields(obj, [vars(cls)["cell_contents"]])
        if cls in (types.BuiltinMethodType, types.MethodWrapperType):
            return [obj.__self__]
        if cls is _MEMOIZED:  # its entries can be cleared or visited, but not set
            self._rewinds += [] if obj.cache_info().currsize else [obj.cache_clear]
            parts = gc.get_referents(obj)
            return [item for part in parts for item in (part.values() if type(part) is dict else [part])]
        if issubclass(cls, Tensor):
            self._keep_tensor(obj)
            return self._keep_hooks(obj)
        if cls in (bytearray, array.array):
            self._rewinds.append(functools.partial(operator.setitem, obj, slice(None), obj[:]))
        elif issubclass(cls, numpy.ndarray) and obj.flags.writeable:
            copy = obj.copy()
            self._rewinds.append(lambda: None if obj.tobytes() == copy.tobytes() else numpy.copyto(obj, copy))
            return obj.flat if obj.dtype == object else ()
        elif issubclass(cls, (torch.Generator, numpy.random.Generator, numpy.random.RandomState, random.Random)):
            self._keep_generator(obj)
        return ()

    def _keep(self, read: Callable[[], list[Any]], write: Callable[[list[Any]], object]) -> list[Any]:
        """Record the references that `read` lists, and return those that are left to visit."""

        def put_back(items: list[Any]) -> None:
            if len(now := read()) != len(items) or any(map(operator.is_not, now, items)):
                write(items)

        def replace_iterators() -> None:
            put_back([_stand_in(item) if id(item) in iterators else item for item in saved])

        saved = read()
        iterators = {id(item) for item in saved if self._is_one_shot(item)}
        self._rewinds.append(replace_iterators)
        if not iterators:
            return saved
        self._exit.callback(put_back, saved)
        replace_iterators()
        originals = set(map(id, saved))
        return [item for item in read() if id(item) in originals]

    def _keep_fields(self, obj: object, descriptors: Iterable[Any]) -> Iterator[object]:
        def read(field: Any) -> list[Any]:
            with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
                return [field.__get__(obj)]
            return []

        def write(field: Any, items: list[Any]) -> None:
            with contextlib.suppress(AttributeError):  # a read-only field
                field.__set__(obj, *items) if items else field.__delete__(obj)

        for field in descriptors:
            yield from self._keep(functools.partial(read, field), functools.partial(write, field))

    def _keep_names(self, cls: type | None, namespace: Any, names: Iterable[str] | None) -> list[Any]:
        """Record some of a module's globals, or all the attributes of the class `cls`."""

        def read() -> list[Any]:
            return [item for name in names or namespace if name in namespace for item in (name, namespace[name])]

        def write(items: list[Any]) -> None:
            wanted = dict(zip(items[::2], items[1::2], strict=True))
            for name in set(read()[::2]) - set(wanted):
                delattr(cls, name) if cls else namespace.pop(name)
            for name, value in wanted.items():
                if name not in namespace or namespace[name] is not value:
                    setattr(cls, name, value) if cls else namespace.update({name: value})

        return self._keep(read, write) if cls or names else []

    def _keep_generator(self, generator: Any) -> None:
        if isinstance(generator, numpy.random.Generator):
            undo = functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
        elif hasattr(generator, "get_state"):
            undo = functools.partial(generator.set_state, generator.get_state())
        elif isinstance(generator, random.SystemRandom):
            return
        else:
            undo = functools.partial(generator.setstate, generator.getstate())
        self._generators.append(undo)

    def _keep_hooks(self, x: Tensor) -> list[object]:
        saved = list(map(dict, tensor_hooks(x)))

        def put_back() -> None:
            for table, hooks in zip(tensor_hooks(x), saved, strict=True):
                table.clear()
                table.update(hooks)

        self._rewinds.append(put_back)
        return [hook for hooks in saved for hook in hooks.values()]

    def _keep_tensor(self, x: Tensor) -> None:
        if torch.nn.parameter.is_lazy(x) or x.is_meta or torch.func.debug_unwrap(x) is not x:
            return
        if x.device not in self.devices:
            self.devices.append(x.device)
            if not x.is_cpu:
                module, device = torch.get_device_module(x.device), x.device
                self._generators.append(functools.partial(module.set_rng_state, module.get_rng_state(device), device))
        if x.is_leaf or x.retains_grad:
            self._exit.callback(setattr, x, "grad", x.grad)
            x.grad = None
            self.leaves += [x] * x.requires_grad
        self._rewinds.append(_tensor_restorer(x))
