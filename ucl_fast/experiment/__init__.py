"""Runs the paper's evaluation protocol. No other code sees the true labels of later tasks."""
