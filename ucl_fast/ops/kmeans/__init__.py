"""Runs K-means on dense and sparse rows, in one process or over a process group."""
