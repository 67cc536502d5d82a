"""Lets pytorch-ood and OpenOOD use our detectors."""
