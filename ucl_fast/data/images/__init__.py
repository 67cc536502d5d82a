"""Decodes, resizes and augments images."""
