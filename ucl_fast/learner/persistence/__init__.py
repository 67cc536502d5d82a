"""Saving and loading learners and discoveries, and upgrading older formats."""
