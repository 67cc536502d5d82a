"""The base classes, the registry and the helpers that all detectors share."""
