"""From a layout to a running kernel: launches, the compiler, layout arithmetic and shared device functions."""
