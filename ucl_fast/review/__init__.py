"""A learner's folder, and the pages and tables that show it to a person."""
