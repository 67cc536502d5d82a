"""Searches a bank of rows for each query's nearest neighbours, exactly or approximately."""
