"""Writes the static pages and tables that show a learner and its discoveries to a person."""
