"""Holds the base classes, the registry and the helpers that detectors share."""
