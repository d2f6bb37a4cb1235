"""Zero-copy views, and the fusion of their gradients."""
