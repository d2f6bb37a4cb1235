"""The p-norm of a broadcast difference, and the ops that are forms of it."""
