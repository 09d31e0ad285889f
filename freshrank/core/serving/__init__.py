"""From a user's state to a list: retrieval, ranking and exploration."""
