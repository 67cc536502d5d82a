"""Exact and approximate searches for the nearest rows of a bank."""
