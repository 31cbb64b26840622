"""What a subset does to the pool's concepts, and the page that shows it."""
