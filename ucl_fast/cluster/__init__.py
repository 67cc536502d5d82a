"""Clustering estimators."""
