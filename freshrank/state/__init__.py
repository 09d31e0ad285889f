"""What is remembered about users and items, and where it is stored."""
