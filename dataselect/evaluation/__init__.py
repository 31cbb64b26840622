"""Training on a subset and scoring the result: maths on arrays."""
