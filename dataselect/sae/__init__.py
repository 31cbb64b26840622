"""Sparse autoencoders that turn patch tokens into concepts."""
