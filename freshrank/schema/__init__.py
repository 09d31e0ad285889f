"""The data that the layers pass to each other: events, examples, features and their formats."""
