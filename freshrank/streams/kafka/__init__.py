"""Kafka's clients, wrapped: connections, readers, producers and transactions."""
