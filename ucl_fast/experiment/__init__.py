"""The evaluation protocol. No other code sees the true labels of later tasks."""
