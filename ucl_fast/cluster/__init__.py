"""Holds the K-means estimator, and the geometry that detectors, heads and discovery share."""
