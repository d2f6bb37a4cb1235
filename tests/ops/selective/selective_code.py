"""Checks the machine code of the selective scan's loops, for a process of its own. It needs no GPU."""

import collections
import re

import torch
from every_kernel import spilled_bytes
from triton.backends.compiler import GPUTarget

from tritongrad._ops.selective.api import SelectiveScan


def innermost_loop(launch):
    """How often each instruction occurs in the longest loop that has no other in it."""
    compiled = launch.variant(True).compile(GPUTarget("cuda", 90, 32))
    assert spilled_bytes(compiled) == 0
    code = compiled.asm["sass"].splitlines()
    labels = {line[:-1]: at for at, line in enumerate(code) if re.fullmatch(r"\w+:", line)}
    jumps = [(labels[found[1]], at) for at, line in enumerate(code) if (found := re.search(r"BRA.* (LBB\d+)", line))]
    loops = [(start, stop) for start, stop in jumps if start < stop]
    loops = [code[a:b] for a, b in loops if not any(a < start and stop < b for start, stop in loops)]
    counts = [collections.Counter(re.findall(r"\t(?:@\S+ )?([A-Z][A-Z0-9]+)", "\n".join(body))) for body in loops]
    return max(counts, key=lambda count: count["FFMA"])


def plans_for(batch, channels, length):
    """Forward's and backward's, for Mamba's operands in bf16."""
    steps, weights = (torch.empty(batch, rows, length, dtype=torch.bfloat16, device="meta") for rows in (channels, 16))
    A, D = torch.empty(channels, 16, device="meta", requires_grad=True), torch.empty(channels, device="meta")
    operands = steps, steps, A, weights, weights, D, steps, D
    settings = SelectiveScan.settings_for(*operands, None, None, True, False, False)
    saved = *operands, SelectiveScan.empty_results(settings, *operands)[1]
    return SelectiveScan.plan_forward(settings, *operands), SelectiveScan.plan_backward(settings, steps, *saved)


def main():
    forward, backward = plans_for(8, 1536, 2048)
    launches = {each.kernel.function.__name__: each for each in (*forward.launches, *backward.launches)}

    # A thread takes a chunk of its share of the states, and softplus and the gate for its share of the steps.
    launch = launches["forward_kernel"]
    count, elements = innermost_loop(launch), 16 * 16 // launch.kernel.constants["SHARES"]
    assert count["SHFL"] == count["LDL"] == 0 and elements <= count["MUFU"] <= elements * 1.25, count
    assert count.total() <= 11 * elements, count

    # It takes a chunk of one state, with a shuffle for each term of dB and of dC.
    count = innermost_loop(launches["backward_kernel"])
    assert (count["MUFU"], count["SHFL"]) == (16, 32) and not count.keys() & {"BAR", "LDS", "LDL", "STL"}, count
    assert count.total() <= 20 * 16, count
    print("done")


if __name__ == "__main__":
    main()
