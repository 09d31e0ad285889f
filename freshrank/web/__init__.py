"""HTTP: health, metrics, ranking on request and the dashboard. It knows nothing of Kafka."""
