"""Ranking detectors on a model and its data."""
