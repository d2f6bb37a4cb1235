"""Tools that measure the library: `compare`, the self-check and the demo."""
