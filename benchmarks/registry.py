"""Every case of the tables, with its targets. Each gives its real size first and its toy size second."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

import tritongrad
from benchmarks import calls
from benchmarks.case import Case, Shape, Targets, near_one, tensor_case
from benchmarks.examples import attention, corner_pooling, gaussian_process, huggingface, recurrent, state_space

Pick = Callable[[Any, Any], Any]  # (real, toy) -> the one in use

BF16 = torch.bfloat16
SQUARE = (8192, 8192), (4, 8)
QKV = (8, 2048, 12288), (2, 3, 12)
ALL = slice(None)


def _case(name: str, shapes: list[Shape], pair: calls.Pair, *targets: float | None, **fields: Any) -> Case:
    """The name starts with the op. The targets are lead, floor ratio and peak MiB."""
    return tensor_case(name, name.split()[0], shapes, *pair, targets=Targets(*targets), **fields)


def _core(pick: Pick) -> Iterator[Case]:
    square, images = [pick(*SQUARE)], [pick((16, 128, 128, 128), (2, 2, 3, 4))]
    for op in ("cummax", "cummin"):
        yield _case(f"{op} 8192x8192 last dim", square, calls.call(op, -1), 3, 1.25)
        yield _case(f"{op} 8192x8192 last dim bf16", square, calls.call(op, -1), 4, 1.45, dtype=BF16)
        yield _case(f"{op} 8192x8192 dim 0", square, calls.call(op, 0), 4.5, 1.7)
        yield _case(f"{op} 2^24", [pick((2**24,), (32,))], calls.call(op, 0), 150, 2)
        yield _case(f"{op} 64x2^20 last dim", [pick((64, 2**20), (2, 16))], calls.call(op, -1), 11, 1.7)
        yield _case(f"{op} 2^18x64 dim 0", [pick((2**18, 64), (16, 2))], calls.call(op, 0), 6, 2)
        yield _case(f"{op} 16x128x128x128 dim 2", images, calls.call(op, 2), 1.8, 1.3)
        yield _case(f"{op} 16x128x128x128 dim 3", images, calls.call(op, 3), 2.5, 1.3)

    long, dist = [pick((2**26,), (64,))] * 2, calls.call("dist")
    for p in (1, 2, 3, math.inf):
        yield _case(f"dist 2^26 p={p}", long, calls.call("dist", p), 1.3, 1.12)
    yield _case("dist 2^26 bf16", long, dist, 2, 1.15, dtype=BF16)
    yield _case("dist 16384x4096 against 4096", pick([(16384, 4096), (4096,)], [(4, 8), (8,)]), dist, 2, 1.3)
    outer = pick([(4096, 1, 64), (1, 1024, 64)], [(4, 1, 8), (1, 3, 8)])
    yield _case(
        "dist 4096x1x64 against 1x1024x64", outer, dist, 1.8, None, 64, memory_bound=False, eager_elements=2**28
    )

    diagonal = calls.call("diagonal", 0, -2, -1)
    yield _case("diagonal 8192x8192", square, diagonal, None, 1.05)
    yield _case("diagonal 2^20x8x8", [pick((2**20, 8, 8), (2, 8, 8))], diagonal, 1.3, 1.15)
    yield _case("diagonal 2^22x3x3", [pick((2**22, 3, 3), (4, 3, 3))], diagonal, None, 1.25)

    qkv, third = [pick(*QKV)], pick(4096, 4)
    yield _case("split 8x2048x12288 bf16 in three", qkv, calls.call("split", third, -1), 0.9, 1.08, dtype=BF16)
    one_piece = calls.one_piece("split", 1, third, -1)
    yield _case("split 8x2048x12288 bf16 one piece used", qkv, one_piece, 1.4, 1.1, dtype=BF16)
    uneven = calls.call("split", pick([2048, 2048, 3], [4, 4, 3]), -1)
    yield _case("split 16384x4099 into 2048, 2048, 3", [pick((16384, 4099), (3, 11))], uneven, None, 1.15)

    for op in ("cummax", "cummin"):
        yield _case(f"{op} 64x256", [pick((64, 256), (2, 8))], calls.call(op, -1), 0.65, memory_bound=False)
    yield _case("dist 16384", [pick((16384,), (16,))] * 2, dist, 1, memory_bound=False)
    yield _case("diagonal 128x128", [pick((128, 128), (4, 4))], diagonal, 0.93, memory_bound=False)


def _selects(steps: int) -> calls.Pair:
    return calls.separate_calls("select", [(1, t) for t in range(steps)])


def _unbind(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return x.unbind(1)


def _views(pick: Pick) -> Iterator[Case]:
    few: dict[str, Any] = {"peers": ("eager", "compile"), "rivals": ("eager",)}
    # Compiling hundreds of views takes minutes.
    many: dict[str, Any] = {"peers": ("eager", "rewritten"), "rivals": ("eager",), "rewritten": _unbind}
    half = {**few, "dtype": BF16}

    yield _case("unbind 2^22x4 last dim", [pick((2**22, 4), (8, 4))], calls.call("unbind", -1), 1.6, 1.5, **few)
    qkv, third = [pick(*QKV)], pick(4096, 4)
    yield _case("narrow 8x2048x12288 bf16 to a third", qkv, calls.call("narrow", -1, third, third), 1.4, 1.1, **half)
    logits = pick((8, 2048, 32000), (2, 4, 8))
    shift = calls.call("narrow", 1, 0, logits[1] - 1)
    yield _case("narrow 8x2048x32000 bf16 drop last", [logits], shift, 2, 1.1, **half)

    starts = range(0, 3 * third, third)
    narrows = calls.separate_calls("narrow", [(-1, start, third) for start in starts])
    yield _case("narrow 8x2048x12288 bf16 three calls", qkv, narrows, 3, 1.3, fused=True, **half)
    thirds = calls.views([(..., slice(start, start + third)) for start in starts])
    yield _case("views 8x2048x12288 bf16 three slices", qkv, thirds, 4.5, 1.1, **half)
    band = calls.separate_calls("diagonal", [(offset,) for offset in range(-3, 4)])
    yield _case("diagonal 8192x8192 seven calls", [pick(*SQUARE)], band, 2.5, 1.3, fused=True, **few)

    gates = pick((128, 512, 3072), (2, 4, 6))
    yield _case("select 128x512x3072 512 calls", [gates], _selects(gates[1]), 10, fused=True, **many)
    steps = calls.views([(ALL, t) for t in range(gates[1])])
    yield _case("views 128x512x3072 512 selects", [gates], steps, 25, **many)
    small = pick((8, 256, 1024), (2, 3, 4))
    yield _case("select 8x256x1024 256 calls", [small], _selects(small[1]), 0.9, fused=True, memory_bound=False, **many)
    yield _case(
        "contiguous 8192x8192 transposed", [pick(*SQUARE)], calls.contiguous(), None, 1.15, layout="transposed", **few
    )


def _switched(model: torch.nn.Module, *batch: torch.Tensor) -> torch.Tensor:
    with tritongrad.enabled():
        return model(*batch)


def _steps(pick: Pick) -> Iterator[Case]:
    def step(name: str, build: Callable[[str, bool], tuple[Any, ...]], lead: float, **fields: Any) -> Case:
        return Case(
            name,
            "step",
            lambda device: build(device, pick(False, True)),
            _switched,
            lambda model, *batch: model(*batch),
            elements=pick(2**28, 2**8),
            peers=("eager", "rewritten") if "rewritten" in fields else ("eager",),
            rivals=("eager",),
            targets=Targets(lead),
            memory_bound=False,
            **fields,
        )

    def by_hand(model: Any, *batch: torch.Tensor) -> torch.Tensor:
        return model.rewritten(*batch)

    yield step("recurrent layer 128x512x3072", recurrent.build, 2.5, rewritten=by_hand)
    yield step("state-space loop 4x1536x512x16", state_space.build, 1.5, rewritten=by_hand)
    yield step("attention block 4x2048x3072 bf16", attention.build, 1.07, rewritten=by_hand, dtype=BF16)
    yield step("corner pooling 16x128x128x128", corner_pooling.build, 1.7)
    yield step("Gaussian process N=4096", gaussian_process.build, 0.95)
    yield step("Phi-3 two layers 4x2048 bf16", huggingface.build_phi3, 1, dtype=BF16)
    yield step("Mamba two layers 4x512", huggingface.build_mamba, 1)


def _more(pick: Pick) -> Iterator[Case]:
    square = [pick(*SQUARE)]
    yield _case("logcumsumexp 8192x8192 last dim", square, calls.call("logcumsumexp", -1), 6, 1.5)
    yield _case("logcumsumexp 8192x8192 dim 0", square, calls.call("logcumsumexp", 0), 10, 2)
    yield _case("cumprod 8192x8192 last dim", square, calls.call("cumprod", -1), 3, 1.4, data=near_one)
    yield _case("cumsum 8192x8192 last dim", square, calls.call("cumsum", -1), 1.5, 1.2)
    yield _case("cumsum 8192x8192 dim 0", square, calls.call("cumsum", 0), 4, 1.8)
    yield _case("dist 2^18x256 row-wise", [pick((2**18, 256), (4, 8))] * 2, calls.pairwise_distance(), 1.3, 1.12)

    points = pick((2048, 128), (5, 4))
    all_pairs: dict[str, Any] = {"memory_bound": False, "eager_elements": points[0] * math.prod(points) // 2}
    yield _case("cdist 2048x128 p=1", [points] * 2, calls.call("cdist", 1), 10, None, 128, **all_pairs)
    clouds = pick((8, 2048, 3), (2, 4, 3))
    direct = calls.call("cdist", 2, compute_mode="donot_use_mm_for_euclid_dist")
    yield _case("cdist 8x2048x3 p=2 no matmul", [clouds] * 2, direct, 50, output_elements=clouds[0] * clouds[1] ** 2)
    yield _case("pdist 2048x128", [points], calls.call("pdist"), 8, **all_pairs)


def _cpu(pick: Pick) -> Iterator[Case]:
    common: dict[str, Any] = {"rivals": ("eager",), "rewritten": _unbind, "fused": True, "memory_bound": False}
    batch, steps, width = pick((16, 200, 2048), (2, 2, 4))
    short = _case(
        "select 16x200x2048 200 calls",
        [(batch, steps, width)],
        _selects(steps),
        10,
        peers=("eager", "rewritten"),
        **common,
    )
    yield short
    # Eager would take minutes here. Quadratic growth would be 100; the slack over 10 is for the longer input
    # leaving the caches and faulting in fresh pages.
    shape = (batch, 10 * steps, width)
    long = _case("select 16x2000x2048 2000 calls", [shape], _selects(shape[1]), peers=("rewritten",), **common)
    yield replace(long, targets=Targets(growth=20), smaller_twin=short.name)


_TABLES = {"core": _core, "views": _views, "steps": _steps, "more": _more, "cpu": _cpu}
TITLES = {
    "core": "Core",
    "views": "Views",
    "steps": "Whole steps",
    "more": "More scans and distances",
    "cpu": "On the CPU",
}


def table_cases(toy: bool = False) -> list[Case]:
    def pick(real: Any, small: Any) -> Any:
        return small if toy else real

    return [replace(case, table=table) for table, cases in _TABLES.items() for case in cases(pick)]
