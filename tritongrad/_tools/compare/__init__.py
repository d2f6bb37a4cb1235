"""`compare`, which starts in api.py."""
