"""One scan engine, and the ops that run on it."""
