"""Sending images and labels to spreadsheets, folders and other tools, and reading them back."""
