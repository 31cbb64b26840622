"""Selections of samples: their file formats, the rules that make them, and shard export."""
