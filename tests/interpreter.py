"""Makes Triton's interpreter as unforgiving as a GPU, and fast enough for a test suite.

As shipped it ignores vectorisation hints, reads whatever address it is given, gives masked lanes a zero and scans
strictly from left to right. Each of those hides a fault that a GPU would show. It also fuses no multiply-add.
"""

import dataclasses

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

_spans = []
"""The first and one past the last address of each tensor of the running launch."""
_claimed = []
"""The values that got a hint since the last access."""
_patched = set()
_numpy_types = {}
_block_types = {}
_tensor_fields = {}
_NEVER_PROMOTED = {"int32", "int64", "fp32", "fp64"}


def _runs(data, axis, length):
    """`data` with one run of `length` along `axis` in each row."""
    assert data.shape[axis] % length == 0, "a run is longer than its axis"
    return np.moveaxis(data, axis, -1).reshape(-1, length)


def _is_constant(runs):
    return bool((runs == runs[:, :1]).all())


def _check_mask(mask):
    assert mask.data.dtype == bool, "Triton 3.9's interpreter refuses this mask: see tiles.only_if"


def _atomic(original, self, operation, pointers, value, mask, *rest):
    _check_mask(mask)
    return original(self, operation, pointers, value, mask, *rest)


def _check_access(pointers, mask):
    _check_mask(mask)
    _check_alignments()
    size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
    addresses, mask = np.broadcast_arrays(pointers.data.astype(np.int64), mask.data)
    used = addresses[mask]
    inside = np.zeros(used.shape, bool)
    for start, stop in _spans:
        inside |= (start <= used) & (used + size <= stop)
    assert inside.all(), "an access leaves its tensor"

    for axis, run in enumerate(pointers.attr.get("tt.contiguity", ())):
        assert _is_constant(_runs(mask, axis, run)), "a mask changes inside a vector"


def _load(original, self, pointers, mask, other, *rest):
    _check_access(pointers, mask)
    if other is None and pointers.data.size > 1:  # the interpreter drops a lone zero given as `other`
        kind = pointers.get_element_ty()
        other = TensorHandle(np.full(pointers.data.shape, -1, f"i{max(kind.primitive_bitwidth // 8, 1)}"), kind)
        other.data = other.data.view(interpreter._get_np_dtype(kind))  # every bit set: NaN in each float type
    return original(self, pointers, mask, other, *rest)


def _store(original, self, pointers, value, mask, *rest):
    _check_access(pointers, mask)
    return original(self, pointers, value, mask, *rest)


def _hint(original, self, key, value):
    """Every claim must hold in every lane, whatever a mask or some release of the compiler then makes of it."""
    original(self, key, value)
    if key == "tt.constancy":
        for axis, run in enumerate(value):
            assert _is_constant(_runs(self.data, axis, run)), "a value changes inside a run claimed constant"
    elif key == "tt.contiguity":
        size = max(self.get_element_ty().primitive_bitwidth // 8, 1) if self.dtype.is_ptr() else 1
        for axis, run in enumerate(value):
            assert (np.diff(_runs(self.data.astype(np.int64), axis, run)) == size).all(), "a run is not consecutive"
    # Divisibility speaks of the first of each run, so it can be judged only together with the contiguity.
    if key != "tt.constancy":
        _claimed.append(self)


def _check_alignments():
    for handle in _claimed:
        runs = handle.attr.get("tt.contiguity", [1] * handle.data.ndim)
        for axis, alignment in enumerate(handle.attr.get("tt.divisibility", ())):
            assert (_runs(handle.data, axis, runs[axis])[:, 0] % alignment == 0).all(), "a run is not aligned"
    _claimed.clear()


def _broadcast(original, self, handle, shape):
    """Runs survive along the axes that keep their extent, as they do in the compiler."""
    result = original(self, handle, shape)
    if "tt.contiguity" in handle.attr:
        extents = zip(handle.attr["tt.contiguity"], handle.data.shape, shape, strict=True)
        result.attr["tt.contiguity"] = [run if before == after else 1 for run, before, after in extents]
    return result


def _fma(original, self, x, y, z):
    """The product is exact, as on a GPU."""
    wide = np.longdouble if z.data.dtype == np.float64 else np.float64
    return TensorHandle((x.data.astype(wide) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)


def _tensors(arguments):
    for each in arguments:
        if isinstance(each, tuple):
            yield from _tensors(each)
        elif hasattr(each, "data_ptr"):
            yield each


def _launch(original, self, *arguments, **constants):
    _patched.clear()
    _spans.clear()
    _claimed.clear()
    for x in _tensors(arguments):
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        _spans.append((x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()))
    return original(self, *arguments, **constants)


def _patch_once(original, function):
    """The interpreter patches the whole language anew for each call of a device function, which is half its time."""
    # What it patches depends only on which of the two language modules the function can see.
    languages = frozenset(function.__globals__.keys() & {"tl", "core"})
    if languages not in _patched:
        _patched.add(languages)
        return original(function)


def _numpy_type(original, kind):
    kind = kind.scalar
    if kind.name not in _numpy_types:
        _numpy_types[kind.name] = original(kind)
    return _numpy_types[kind.name]


def _new_block_type(original, self, element, shape):
    """Each operation builds its result's type and shape anew, out of many small objects. One of each will do."""
    key = element.name, *map(int, shape)
    if key not in _block_types:
        original(self, element, shape)
        _block_types[key] = dict(vars(self))
    vars(self).update(_block_types[key])


def _new_tensor(original, self, handle, kind):
    if kind.name not in _tensor_fields:
        original(self, None, kind)
        _tensor_fields[kind.name] = dict(vars(self))
    vars(self).update(_tensor_fields[kind.name], handle=handle)


def _same_shape(original, self, left, right):
    """Most operands need no broadcasting, and finding that out is a third of the interpreter's time."""
    if left.type.is_block() and right.type.is_block() and left.handle.data.shape == right.handle.data.shape:
        return left, right
    return original(self, left, right)


def _same_type(original, self, left, right, *options, **named):
    """Likewise for promotion, which leaves two operands of one of these types as they are."""
    if type(left) is type(right) is tl.tensor and left.dtype is right.dtype and left.dtype.name in _NEVER_PROMOTED:
        return self.broadcast_impl_value(left, right)
    return original(self, left, right, *options, **named)


def _combine(self, inputs, earlier, later):
    operands = [
        self.to_tensor(data, x.dtype) for side in (earlier, later) for data, x in zip(side, inputs, strict=True)
    ]
    results = self.combine_fn.fn(*operands)
    return [result.handle.data for result in (results if isinstance(results, (tuple, tl.tuple)) else (results,))]


def _tree_scan(original, self, inputs):
    """Combine stretches that start anywhere, as a GPU does, so that an operator must really be associative."""
    words = [np.moveaxis(x.handle.data, self.axis, 0).copy() for x in inputs]
    steps, reach = np.arange(len(words[0])), 1
    while reach < len(steps):
        later = steps[steps & reach != 0]
        earlier = later // reach * reach - 1
        combined = _combine(self, inputs, [word[earlier] for word in words], [word[later] for word in words])
        for word, result in zip(words, combined, strict=True):
            word[later] = result
        reach *= 2
    return [self.to_tensor(np.moveaxis(word, 0, self.axis), x.dtype) for word, x in zip(words, inputs, strict=True)]


def _tree_reduce(original, self, inputs):
    if self.axis is None:
        return original(self, inputs)
    words = [np.moveaxis(x.handle.data, self.axis, 0) for x in inputs]
    while len(words[0]) > 1:
        words = _combine(self, inputs, [word[::2] for word in words], [word[1::2] for word in words])
    words = [np.moveaxis(word, 0, self.axis) if self.keep_dims else word[0] for word in words]
    return [self.to_tensor(word, x.dtype) for word, x in zip(words, inputs, strict=True)]


def _wrap(owner, name, wrapper):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def install():
    _wrap(InterpreterBuilder, "create_masked_load", _load)
    _wrap(InterpreterBuilder, "create_masked_store", _store)
    _wrap(InterpreterBuilder, "create_atomic_rmw", _atomic)
    _wrap(InterpreterBuilder, "create_broadcast", _broadcast)
    _wrap(InterpreterBuilder, "create_fma", _fma)
    _wrap(TensorHandle, "set_attr", _hint)
    _wrap(GridExecutor, "__call__", _launch)
    _wrap(interpreter, "_patch_lang", _patch_once)
    _wrap(ScanOps, "generic_scan", _tree_scan)
    _wrap(ReduceOps, "generic_reduce", _tree_reduce)
    # Overflow checks report only in debug mode, yet triple the cost of integer arithmetic.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _wrap(interpreter, "_get_np_dtype", _numpy_type)
    _wrap(tl.block_type, "__init__", _new_block_type)
    _wrap(tl.tensor, "__init__", _new_tensor)
    _wrap(type(interpreter.interpreter_semantic), "broadcast_impl_value", _same_shape)
    _wrap(type(interpreter.interpreter_semantic), "binary_op_type_checking_impl", _same_type)
