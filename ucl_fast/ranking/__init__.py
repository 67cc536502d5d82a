"""Ranks the detectors on a model and its data."""
