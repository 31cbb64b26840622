"""The work directory: fingerprinted results, atomic files, locks and remembered settings."""
