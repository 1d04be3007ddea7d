"""Collections: one owned child for each live entry of an index."""
