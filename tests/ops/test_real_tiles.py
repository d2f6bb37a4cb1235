"""Every op with the real tiles of large and of small sizes, in the layouts that allow no vector accesses.

Tiny tiles give each thread one element, and so hide what a compiler makes of a claim about its neighbours.
"""

import pytest
import torch
from records import RECORDS, check
from support import LAYOUTS, TUNED

VARIANTS = {
    "odd": (265, "dense", "dense", torch.bfloat16),
    "strided": (264, "transposed", "stepped", torch.float32),
    "expanded": (264, "expanded", "constant", torch.float32),
}


@pytest.mark.parametrize("variant, tiles", [*[(name, TUNED) for name in VARIANTS], ("strided", {})], ids=str)
@pytest.mark.parametrize("record", RECORDS, ids=str)
def test_values_and_gradients(record, variant, tiles, rig, tune):
    tune(**tiles)
    width, given, incoming, dtype = VARIANTS[variant]
    sample = record.real(width)
    if record.family == "embedding":
        given = incoming  # its operand is a gradient
    check(record, sample, record.operands(sample, dtype, rig.device, given), rig, lay=LAYOUTS[incoming], slack=4)
