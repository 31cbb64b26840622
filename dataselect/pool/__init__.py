"""From SOURCE to samples: finding shards, reading them, decoding images, joining metadata."""
