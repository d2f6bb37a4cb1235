"""Where a view lies in its base, and when it is worth a node of ours."""
