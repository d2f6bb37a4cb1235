"""The ops, by family. Each has an `api`, a `reference` in torch ops, a `plan` and its `kernels`."""
