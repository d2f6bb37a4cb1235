"""A plan that is repeated gets a function with its loops written out, as Inductor writes its wrappers.

That takes about a tenth off a small step's host time. For `cummax` the source is:

    def replay(x0):
        p0 = x0.data_ptr()
        if (p0) % 16 or x0.get_device() != device or current_device() != device:
            return in_general(x0)
        x1 = empty(shape1, strides1, dtype1)
        p1 = x1.data_ptr()
        ...
        stream = current_stream(device)
        launch0(programs0, 1, 1, stream, *handles0, ((p0, p1, p2, p3,), *rest0))
        return (x1, x2, x3,)

All sizes are variables, so plans with the same structure share one compiled source.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple


class Wiring(NamedTuple):
    """The part of a launch that the source depends on."""

    tensors: tuple[int, ...]
    skips: bool
    """Whether the first pointer starts some bytes into its tensor."""
    bundled: bool


@functools.lru_cache(1024)
def binder(inputs: int, outputs: int, scratch: int, launches: tuple[Wiring, ...]) -> Callable[..., Any]:
    """A function from the source's variables to `replay`.

    They are `in_general`, `device`, `current_device`, `current_stream` and `empty`; each output's shape, strides and
    dtype; the scratch's buffer and its parts' offsets; and each launch's function, programs, handles, other arguments
    and bytes to skip.
    """

    def listed(prefix: str, numbers: Any) -> str:
        return "".join(f"{prefix}{at}, " for at in numbers)

    given, fresh = range(inputs), range(inputs, inputs + outputs)
    variables = ["in_general, device, current_device, current_stream, empty"]
    misaligned = " | ".join(f"p{at}" for at in given)
    lines = [
        *[f"p{at} = x{at}.data_ptr()" for at in given],
        f"if ({misaligned}) % 16 or x0.get_device() != device or current_device() != device:",
        f"    return in_general({listed('x', given)})",
    ]
    for at in fresh:
        variables.append(buffer := f"shape{at}, strides{at}, dtype{at}")
        lines += f"x{at} = empty({buffer})", f"p{at} = x{at}.data_ptr()"
    variables.append("scratch_buffer")
    lines += ["scratch = empty(*scratch_buffer)"] * (scratch > 0)
    for at in range(fresh.stop, fresh.stop + scratch):
        variables.append(f"offset{at}")
        lines.append(f"p{at} = scratch.data_ptr() + offset{at}")
    lines.append("stream = current_stream(device)")
    for at, (tensors, skips, bundled) in enumerate(launches):
        variables.append(f"launch{at}, programs{at}, handles{at}, rest{at}, skip{at}")
        arguments = f"({f'skip{at} + ' * skips}{listed('p', tensors)}), *rest{at}"
        lines.append(
            f"launch{at}(programs{at}, 1, 1, stream, *handles{at}, {f'({arguments})' if bundled else arguments})"
        )
    body = "".join(f"\n        {line}" for line in (*lines, f"return ({listed('x', fresh)})"))
    namespace: dict[str, Any] = {}
    exec(
        f"def bind({', '.join(variables)}):\n    def replay({listed('x', given)}):{body}\n    return replay", namespace
    )
    return namespace["bind"]
