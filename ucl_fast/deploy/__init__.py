"""Exports a learner or a calibrated detector as one file that runs without this package."""
