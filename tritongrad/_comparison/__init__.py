"""compare(): whether tritongrad helps a training step, and where to switch it on."""
