"""What `patch` must know of Modules."""

import torch

REPLICATE = "_replicate_for_data_parallel"


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The Module inside a result of torch.compile, and any other itself."""
    return dict(module.named_children()).get("_orig_mod", module)
