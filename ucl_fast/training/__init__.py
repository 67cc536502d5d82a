"""The one training loop, the methods and their losses."""
