"""Sends images and labels to spreadsheets, folders and other tools, and reads them back."""
