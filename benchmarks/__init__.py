"""Speed and memory of tritongrad beside its peers. See `python -m benchmarks --help` and docs/benchmarking.md."""
