"""Locks and safe writing."""
