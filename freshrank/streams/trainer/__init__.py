"""The trainer's role: it learns from `examples`, and publishes model versions."""
