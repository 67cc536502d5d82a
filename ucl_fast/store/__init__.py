"""Files that survive a kill or a full disk: atomic writes, checksums, locks and format numbers."""
