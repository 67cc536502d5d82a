"""Reads CSV, Parquet, pandas and Hugging Face tables."""
