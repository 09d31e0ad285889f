"""A team's own data, from files and from topics, as freshrank's events."""
