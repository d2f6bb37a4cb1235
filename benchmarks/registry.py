"""Every case of the tables. Each gives its real size first and its toy size second."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

import tritongrad
from benchmarks import calls
from benchmarks.case import Case, Pick, Shape, near_one, tensor_case
from benchmarks.everyday import everyday
from benchmarks.examples import (
    advantages,
    attention,
    codebook,
    corner_pooling,
    edge_conv,
    gaussian_process,
    huggingface,
    lru,
    min_gru,
    point_cloud,
    recurrent,
    set_abstraction,
    state_space,
    surface_fit,
)
from benchmarks.loops import loop_case, loops
from benchmarks.models import models
from benchmarks.neighbours import clustered, neighbours, with_outliers
from benchmarks.per_sample import per_sample
from benchmarks.point_clouds import point_clouds
from benchmarks.recurrences import recurrences
from benchmarks.references import references
from benchmarks.sampling import sampling
from benchmarks.selective import selective

BF16 = torch.bfloat16
SQUARE = (8192, 8192), (4, 8)
QKV = (8, 2048, 12288), (2, 3, 12)
ALL = slice(None)


def _case(name: str, shapes: list[Shape], pair: calls.Pair, **fields: Any) -> Case:
    """The name starts with the op."""
    return tensor_case(name, name.split()[0], shapes, *pair, **fields)


def _scans(pick: Pick) -> Iterator[Case]:
    square, images = [pick(*SQUARE)], [pick((16, 128, 128, 128), (2, 2, 3, 4))]
    for op in ("cummax", "cummin"):
        yield _case(f"{op} 8192x8192 last dim", square, calls.call(op, -1))
        yield _case(f"{op} 8192x8192 last dim bf16", square, calls.call(op, -1), dtype=BF16)
        yield _case(f"{op} 8192x8192 dim 0", square, calls.call(op, 0))
        yield _case(f"{op} 2^24", [pick((2**24,), (32,))], calls.call(op, 0))
        yield _case(f"{op} 64x2^20 last dim", [pick((64, 2**20), (2, 16))], calls.call(op, -1))
        yield _case(f"{op} 2^18x64 dim 0", [pick((2**18, 64), (16, 2))], calls.call(op, 0))
        yield _case(f"{op} 16x128x128x128 dim 2", images, calls.call(op, 2))
        yield _case(f"{op} 16x128x128x128 dim 3", images, calls.call(op, 3))
        yield _case(f"{op} 64x256", [pick((64, 256), (2, 8))], calls.call(op, -1), memory_bound=False)
    for op in ("cumsum", "logcumsumexp"):
        yield _case(f"{op} 8192x8192 last dim", square, calls.call(op, -1))
        yield _case(f"{op} 8192x8192 dim 0", square, calls.call(op, 0))
    yield _case("cumprod 8192x8192 last dim", square, calls.call("cumprod", -1), data=near_one)
    for op in ("cumsum", "logcumsumexp", "cumprod"):
        fields: dict[str, Any] = {"data": near_one if op == "cumprod" else None, "peers": ("eager",)}
        yield _case(f"{op} 2^24", [pick((2**24,), (32,))], calls.call(op, 0), **fields)
        yield _case(f"{op} 64x2^20 last dim", [pick((64, 2**20), (2, 16))], calls.call(op, -1), **fields)


def _distances(pick: Pick) -> Iterator[Case]:
    long, dist = [pick((2**26,), (64,))] * 2, calls.call("dist")
    for p in (1, 2, 3, math.inf):
        yield _case(f"dist 2^26 p={p}", long, calls.call("dist", p))
    yield _case("dist 2^26 bf16", long, dist, dtype=BF16)
    yield _case("dist 16384x4096 against 4096", pick([(16384, 4096), (4096,)], [(4, 8), (8,)]), dist)
    outer = pick([(4096, 1, 64), (1, 1024, 64)], [(4, 1, 8), (1, 3, 8)])
    yield _case("dist 4096x1x64 against 1x1024x64", outer, dist, memory_bound=False, eager_elements=2**28)
    yield _case("dist 2^18x256 row-wise", [pick((2**18, 256), (4, 8))] * 2, calls.pairwise_distance())
    yield _case("dist 16384", [pick((16384,), (16,))] * 2, dist, memory_bound=False)

    points = pick((2048, 128), (5, 4))
    all_pairs: dict[str, Any] = {"memory_bound": False, "eager_elements": points[0] * math.prod(points) // 2}
    yield _case("cdist 2048x128 p=1", [points] * 2, calls.call("cdist", 1), **all_pairs)
    clouds = pick((8, 2048, 3), (2, 4, 3))
    direct = calls.call("cdist", 2, compute_mode="donot_use_mm_for_euclid_dist")
    yield _case("cdist 8x2048x3 p=2 no matmul", [clouds] * 2, direct, output_elements=clouds[0] * clouds[1] ** 2)
    yield (triangle := _case("pdist 2048x128", [points], calls.call("pdist"), **all_pairs))
    yield from (clustered(triangle, 10, "shuffled"), with_outliers(triangle))


def _selects(steps: int) -> calls.Pair:
    return calls.separate_calls("select", [(1, t) for t in range(steps)])


def _unbind(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return x.unbind(1)


def _views(pick: Pick) -> Iterator[Case]:
    few: dict[str, Any] = {"peers": ("eager", "compile")}
    # Compiling hundreds of views takes minutes.
    many: dict[str, Any] = {"peers": ("eager", "rewritten"), "rewritten": _unbind}
    half = {**few, "dtype": BF16}

    square, diagonal = [pick(*SQUARE)], calls.call("diagonal", 0, -2, -1)
    yield _case("diagonal 8192x8192", square, diagonal)
    yield _case("diagonal 2^20x8x8", [pick((2**20, 8, 8), (2, 8, 8))], diagonal)
    yield _case("diagonal 2^22x3x3", [pick((2**22, 3, 3), (4, 3, 3))], diagonal)
    yield _case("diagonal 128x128", [pick((128, 128), (4, 4))], diagonal, memory_bound=False)
    band = calls.separate_calls("diagonal", [(offset,) for offset in range(-3, 4)])
    yield _case("diagonal 8192x8192 seven calls", square, band, **few)

    qkv, third = [pick(*QKV)], pick(4096, 4)
    yield _case("split 8x2048x12288 bf16 in three", qkv, calls.call("split", third, -1), dtype=BF16)
    yield _case("split 8x2048x12288 bf16 one piece used", qkv, calls.one_piece("split", 1, third, -1), dtype=BF16)
    uneven = calls.call("split", pick([2048, 2048, 3], [4, 4, 3]), -1)
    yield _case("split 16384x4099 into 2048, 2048, 3", [pick((16384, 4099), (3, 11))], uneven)
    yield _case("unbind 2^22x4 last dim", [pick((2**22, 4), (8, 4))], calls.call("unbind", -1), **few)

    yield _case("narrow 8x2048x12288 bf16 to a third", qkv, calls.call("narrow", -1, third, third), **half)
    logits = pick((8, 2048, 32000), (2, 4, 8))
    yield _case("narrow 8x2048x32000 bf16 drop last", [logits], calls.call("narrow", 1, 0, logits[1] - 1), **half)
    starts = range(0, 3 * third, third)
    narrows = calls.separate_calls("narrow", [(-1, start, third) for start in starts])
    yield _case("narrow 8x2048x12288 bf16 three calls", qkv, narrows, **half)
    thirds = calls.views([(..., slice(start, start + third)) for start in starts])
    yield _case("views 8x2048x12288 bf16 three slices", qkv, thirds, **half)

    gates, small = pick((128, 512, 3072), (2, 4, 6)), pick((8, 256, 1024), (2, 3, 4))
    yield _case("select 128x512x3072 512 calls", [gates], _selects(gates[1]), **many)
    yield _case("views 128x512x3072 512 selects", [gates], calls.views([(ALL, t) for t in range(gates[1])]), **many)
    yield _case("select 8x256x1024 256 calls", [small], _selects(small[1]), memory_bound=False, **many)
    yield _case("contiguous 8192x8192 transposed", square, calls.contiguous(), layout="transposed", **few)


def _switched(model: torch.nn.Module, *batch: torch.Tensor) -> torch.Tensor:
    with tritongrad.enabled():
        return model(*batch)


def _steps(pick: Pick) -> Iterator[Case]:
    def step(name: str, build: Callable[[str, bool], tuple[Any, ...]], **fields: Any) -> Case:
        return Case(
            name,
            "step",
            lambda device: build(device, pick(False, True)),
            _switched,
            lambda model, *batch: model(*batch),
            elements=pick(2**28, 2**8),
            peers=("eager", "rewritten") if "rewritten" in fields else ("eager",),
            memory_bound=False,
            **fields,
        )

    def by_hand(model: Any, *batch: torch.Tensor) -> torch.Tensor:
        return model.rewritten(*batch)

    def with_our_ops(model: Any, *batch: torch.Tensor) -> torch.Tensor:
        return model.ours(*batch)

    yield step("recurrent layer 128x512x3072", recurrent.build, rewritten=by_hand)
    yield step("state-space loop 4x1536x512x16", state_space.build, rewritten=by_hand)
    yield step("attention block 4x2048x3072 bf16", attention.build, rewritten=by_hand, dtype=BF16)
    yield step("corner pooling 16x128x128x128", corner_pooling.build)
    yield step("Gaussian process N=4096", gaussian_process.build)
    yield step("Phi-3 two layers 4x2048 bf16", huggingface.build_phi3, dtype=BF16)
    yield step("Mamba two layers 4x512", huggingface.build_mamba)
    yield step("Mamba two layers 8x256", functools.partial(huggingface.build_mamba, batch=(8, 256)))
    yield step("RecurrentGemma three layers 16x512 bf16", huggingface.build_recurrent_gemma, dtype=BF16)
    for name, example in [
        ("state-space 4x1536x512x16 as one linear_scan", state_space),
        ("minGRU 16x1024x512 as one linear_scan", min_gru),
        ("LRU 16x1024x512 as one linear_scan", lru),
        ("advantages 256x4096 as one linear_scan", advantages),
        ("point clouds 16x4096x3 with chamfer", point_cloud),
        ("codebook 65536x64 among 8192 with knn", codebook),
        ("EdgeConv 16x4096x64 with knn", edge_conv),
        ("set abstraction 1024 of 16x4096 with farthest_points", set_abstraction),
    ]:
        yield replace(step(name, example.build), ours=with_our_ops)
    # At the example's million points, each step of the plain form would take a minute.
    fewer = functools.partial(surface_fit.build, points=100_000)
    yield replace(step("surface fit 100000x3 with chamfer", fewer), ours=with_our_ops)


def _cpu(pick: Pick) -> Iterator[Case]:
    common: dict[str, Any] = {"rewritten": _unbind, "memory_bound": False}
    short, long = pick((16, 200, 2048), (2, 2, 4)), pick((16, 2000, 2048), (2, 20, 4))
    yield _case("select 16x200x2048 200 calls", [short], _selects(short[1]), peers=("eager", "rewritten"), **common)
    # Eager's time is quadratic in the number of calls, and would be minutes here.
    yield _case("select 16x2000x2048 2000 calls", [long], _selects(long[1]), peers=("rewritten",), **common)
    yield loop_case("out[:, t] = h", (16, 200, 2048), pick)
    yield from references(pick)


def table_cases(toy: bool = False) -> list[Case]:
    def pick(real: Any, small: Any) -> Any:
        return small if toy else real

    tables = {"scans": _scans, "recurrences": recurrences, "selective": selective}
    tables |= {"distances": _distances, "neighbours": neighbours}
    tables |= {"point_clouds": point_clouds, "sampling": sampling, "per_sample": per_sample}
    tables |= {"views": _views, "everyday": everyday, "loops": loops, "steps": _steps, "models": models, "cpu": _cpu}
    return [replace(case, table=table) for table, cases in tables.items() for case in cases(pick)]
