"""Speed and memory beside the peers. See `python -m benchmarks --help` and docs/internals/benchmarking.md."""
