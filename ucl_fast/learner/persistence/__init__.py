"""Saves and loads learners and discoveries, and upgrades those of earlier formats."""
