"""Whole training steps in plain torch, as people write them.

Each `build(device, toy)` returns a model followed by its batch, and `model(*batch)` is the result. Where a careful
author would reach for `split` or `unbind`, `model.rewritten(*batch)` is the same written that way. Where an op that
torch lacks does the work, `model.ours(*batch)` calls it.
"""
