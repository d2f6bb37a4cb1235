"""The point-cloud functions of other libraries, with their signatures and conventions. Neither library is imported."""

from tritongrad.compat import pyg, pytorch3d

__all__ = ["pyg", "pytorch3d"]
