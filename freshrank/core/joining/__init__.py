"""From events to examples: the event-time merge, and a partition of the users."""
