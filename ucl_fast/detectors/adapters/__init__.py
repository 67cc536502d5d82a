"""Adapters that let pytorch-ood and OpenOOD use our detectors."""
