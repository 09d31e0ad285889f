"""The Kafka shell: topics, transactions, and the Faust agents that drive the core."""
