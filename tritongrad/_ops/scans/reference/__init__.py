"""What the ops mean, in torch's own ops. Nothing here imports Triton."""
