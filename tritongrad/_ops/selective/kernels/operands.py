"""The small kernels before and after a scan."""

import triton
import triton.language as tl

from tritongrad._core.tiles import convert, load, loop
from tritongrad._ops.selective.kernels.grid import Sizes


@triton.jit
def pack_kernel(
    ptrs: tl.tuple, shape: tl.tuple, strides: tl.tuple, shared: tl.tuple, FORM: tl.constexpr, CHUNKS: tl.constexpr,
    INDEX: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """Copy B and C so that the scans need no masks, strides or conversions for them, and make each chunk's resets bits.

    `shared` says how many of the scan's groups one group of B, and one of C, serves.
    """
    sizes = Sizes(*shape)
    program, blocks = tl.program_id(0).to(INDEX), tl.cdiv(sizes.chunks, CHUNKS)
    first, group, batch = program % blocks * CHUNKS, program // blocks % sizes.groups, program // blocks // sizes.groups
    RUNS: tl.constexpr = FORM.steps // FORM.run
    runs, within = first * RUNS + tl.arange(0, CHUNKS * RUNS)[:, None], tl.arange(0, FORM.slots * FORM.run)[None, :]
    FLIP: tl.constexpr = FORM.steps - 1 if FORM.reverse else 0
    times, states = (runs * FORM.run + within % FORM.run) ^ FLIP, within // FORM.run
    rows = (program // blocks * sizes.chunks + runs // RUNS) * (FORM.planes * RUNS) + runs % RUNS
    for which in tl.static_range(2):
        if FORM.varying[which]:
            source, apart = ptrs[which], strides[which]
            offsets = batch * apart[0] + group // shared[which] * apart[1] + states * apart[2] + times * apart[3]
            values = load(source, offsets, (times < sizes.length) & (states < sizes.states), 0, 1, 1, False)
            targets = (rows + which * FORM.varying[0] * RUNS) * (FORM.slots * FORM.run) + within
            tl.store(ptrs[3] + targets, convert(values, FORM.real), runs < sizes.chunks * RUNS)
    if FORM.resets:  # noqa: SIM102
        if group == 0:
            chunks, steps = first + tl.arange(0, CHUNKS), tl.arange(0, FORM.steps)[None, :]
            at = chunks[:, None] * FORM.steps + (steps ^ FLIP)
            flags = tl.load(ptrs[2] + batch * strides[2][0] + at * strides[2][1], at < sizes.length, 0)
            bits = tl.sum((flags != 0).to(tl.int32) << steps, 1)
            tl.store(ptrs[4] + batch * sizes.chunks + chunks, bits, chunks < sizes.chunks)


@triton.jit
def sums_kernel(
    ptrs: tl.tuple,
    jobs: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Add up the programs' parts of several gradients, in a fixed order.

    Each job has a pair of pointers, and sums a dense stack of rows x columns over its rows. It is given as its first
    program, the one after its last, its rows and its columns.
    """
    program = tl.program_id(0).to(INDEX)
    for job in tl.static_range(len(jobs)):
        if (jobs[job][0] <= program) & (program < jobs[job][1]):
            _sum(ptrs[2 * job], ptrs[2 * job + 1], program - jobs[job][0], jobs[job][2], jobs[job][3], ROWS, COLUMNS)


@triton.jit
def _sum(
    source: tl.tensor, target: tl.tensor, program: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(columns, COLUMNS)
    matrix, across = program // blocks, program % blocks * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), source.dtype.element_ty)
    for block in loop(tl.cdiv(rows, ROWS)):
        down = block * ROWS + tl.arange(0, ROWS)[:, None]
        offsets = (matrix * rows + down) * columns + across[None, :]
        total += load(source, offsets, (down < rows) & (across[None, :] < columns), 0, 1, 1, False)
    tl.store(target + matrix * columns + across, convert(tl.sum(total, 0), target.dtype.element_ty), across < columns)
