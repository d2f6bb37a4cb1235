"""Plain loops along dim 1, unchanged inside `enabled()`, beside their rewrites with `unbind`, `split` and `stack`."""

from collections.abc import Iterator

import torch
from torch import Tensor

import tritongrad
from benchmarks.case import Case, Forward, Pick, Shape, tensor_case

BLOCK = 8


def stacked(x: Tensor) -> Tensor:
    return torch.stack([x[:, t] for t in range(x.shape[1])], 1)


def stacked_by_hand(x: Tensor) -> Tensor:
    return torch.stack(x.unbind(1), 1)


def gated(x: Tensor) -> Tensor:
    h = x.new_zeros(x.shape[0], x.shape[2])
    for t in range(x.shape[1]):
        h = x[:, t].sigmoid() * h + x[:, t]
    return h


def gated_by_hand(x: Tensor) -> Tensor:
    h = x.new_zeros(x.shape[0], x.shape[2])
    for step in x.unbind(1):
        h = step.sigmoid() * h + step
    return h


def blocks(x: Tensor) -> Tensor:
    return torch.cat([x[:, t : t + BLOCK].tanh() for t in range(0, x.shape[1], BLOCK)], 1)


def blocks_by_hand(x: Tensor) -> Tensor:
    return torch.cat([block.tanh() for block in x.split(BLOCK, 1)], 1)


def written(x: Tensor) -> Tensor:
    h, out = x.new_zeros(x.shape[0], x.shape[2]), torch.zeros_like(x)
    for t, step in enumerate(x.unbind(1)):
        h = (h + step).tanh()
        out[:, t] = h
    return out


def read_back(x: Tensor) -> Tensor:
    out = torch.zeros_like(x)
    for t, step in enumerate(x.unbind(1)):
        out[:, t] = (out[:, t - 1] + step).tanh()
    return out


def written_by_hand(x: Tensor) -> Tensor:
    h, states = x.new_zeros(x.shape[0], x.shape[2]), []
    for step in x.unbind(1):
        h = (h + step).tanh()
        states.append(h)
    return torch.stack(states, 1)


_SMALL, _LARGE = (32, 128, 256), (64, 512, 2048)
LOOPS: dict[str, tuple[Forward, Forward, list[Shape]]] = {
    "stack of x[:, t]": (stacked, stacked_by_hand, [_SMALL, (64, 256, 512), _LARGE]),
    "h = x[:, t].sigmoid() * h + x[:, t]": (gated, gated_by_hand, [_SMALL, _LARGE]),
    "blocks x[:, t:t+8]": (blocks, blocks_by_hand, [_SMALL, _LARGE]),
    "out[:, t] = h": (written, written_by_hand, [_SMALL, _LARGE]),
    "out[:, t] = f(out[:, t-1])": (read_back, written_by_hand, [_LARGE]),
}


def loop_case(loop: str, real: Shape, pick: Pick) -> Case:
    plain, by_hand, _ = LOOPS[loop]
    name, shape = f"{loop} {'x'.join(map(str, real))}", pick(real, (2, 12, 2))
    switched, peers = tritongrad.enabled()(plain), ("eager", "rewritten")
    return tensor_case(name, "loop", [shape], switched, plain, rewritten=by_hand, peers=peers, memory_bound=False)


def loops(pick: Pick) -> Iterator[Case]:
    for loop, (_, _, shapes) in LOOPS.items():
        yield from (loop_case(loop, shape, pick) for shape in shapes)
