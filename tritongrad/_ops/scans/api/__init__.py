"""The public functions and their Functions."""
