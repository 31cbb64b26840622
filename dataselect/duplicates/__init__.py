"""Near-copies: a descriptor proposes pairs, and their aligned pixels decide. Maths on arrays."""
