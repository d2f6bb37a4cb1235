"""The selective scan's kernels. The state is n times the size of the input, so it stays in registers.

A thread owns one channel and a *chunk* of steps, so the recurrence never leaves it. The forward pass stores the state
before each chunk, a *checkpoint*, and the backward pass computes the chunk again from there.

Where batch x channels is too few threads to fill the GPU, time is cut into *segments* that run side by side. A first
pass sums up what each segment does to a state, and each program then goes through the summaries before its own.
"""
