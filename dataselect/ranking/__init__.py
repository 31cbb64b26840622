"""Orders of samples in which every prefix is a good subset."""
