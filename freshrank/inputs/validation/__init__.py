"""`freshrank validate`: what a sample of the topics, or of a file, would teach the model."""
