"""Pick the part of a large training set that is worth training on."""
