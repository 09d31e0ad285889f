"""`freshrank replay`: learning from a log, and measuring the predictions made on the way."""
