"""Whole training steps in plain torch, as people write them. None of them imports tritongrad.

Each `build(device, toy)` returns a model followed by its batch, and `model(*batch)` is the loss. Where a careful author
would reach for `split` or `unbind`, `model.rewritten(*batch)` is the same loss written that way.
"""
