"""Every op with the default tiles, in the layouts that allow no vector accesses.

Tiny tiles give each thread one element, and so hide what a compiler makes of a claim about its neighbours.
"""

import pytest
import torch
from numpy import s_
from records import BY_NAME, RECORDS, Sample, check
from support import LAYOUTS

S = Sample
# Copies get their full tile from 2^16 elements. Scans and distances have theirs at any size.
SAMPLES = {
    "diagonal": lambda n: S((260, n), 1),
    "slice": lambda n: S((260, n), 1, 5, -5, 2),
    "narrow": lambda n: S((260, n), 1, 4, 200),
    "select": lambda n: S((64, 4, n), 1, 2),
    "index": lambda n: S((4, 66, n), s_[1:, ::2, 8:]),
    "views": lambda n: S((260, n), s_[:, 1:], s_[3:]),
    "split": lambda n: S((260, n), 100, 1),
    "split_with_sizes": lambda n: S((260, n), [1, 0, n - 1], 1),
    "chunk": lambda n: S((260, n), 2),
    "unbind": lambda n: S((66, n, 4), 2),
    "tensor_split": lambda n: S((520, n), 2, 1),
    "cummax": lambda n: S((12, n), 1),
    "cummin": lambda n: S((20, n), 0),
    "cumsum": lambda n: S((3, 6, n), 1, reverse=True),
    "cumprod": lambda n: S((n, 12), 0),
    "logcumsumexp": lambda n: S((3, 5 * n), 1),
    "dist": lambda n: S([(20, n), (20, n)], 3, dim=1),
    "cdist": lambda n: S([(24, n // 8), (20, n // 8)], 1),
    "pdist": lambda n: S((24, n // 8)),
    "diagonal_backward": lambda n: S((260,), (260, n), 0, 0, 1),
    "slice_backward": lambda n: S((130, n), (260, n), 0, 0, 260, 2),
    "select_backward": lambda n: S((64, n), (64, 4, n), 1, 2),
    "cummaxmin_backward": lambda n: S([(12, n)] * 3, 1),
}
VARIANTS = {
    "odd": (265, "dense", "dense", torch.bfloat16),
    "strided": (264, "transposed", "stepped", torch.float32),
    "expanded": (264, "expanded", "constant", torch.float32),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", [record.name for record in RECORDS])
def test_values_and_gradients(name, variant, rig):
    width, given, incoming, dtype = VARIANTS[variant]
    record, sample = BY_NAME[name], SAMPLES[name](width)
    if record.family == "embedding":
        given = incoming  # its operand is a gradient
    check(record, sample, record.operands(sample, dtype, rig.device, given), rig, lay=LAYOUTS[incoming], slack=4)
