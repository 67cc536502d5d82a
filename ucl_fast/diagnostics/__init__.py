"""Checks every kernel on this machine, for `ucl-fast check`."""
