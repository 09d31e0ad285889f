"""The `where` language: its text as a tree, attributes as columns, and the one over the other."""
