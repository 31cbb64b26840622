"""Nearest-neighbour graphs over embeddings or concepts."""
