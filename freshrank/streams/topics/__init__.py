"""A deployment's topics: their names, their settings and the messages on them."""
