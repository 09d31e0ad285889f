"""freshrank: Kafka events in, a model that never stops learning, fresh rankings out."""
