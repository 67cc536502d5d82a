"""Turning the labels that users give, or clusters, into class ids."""
