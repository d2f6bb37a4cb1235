"""Zero-copy views. Their gradients are fills and copies, so their kernels are those of `strided`."""
