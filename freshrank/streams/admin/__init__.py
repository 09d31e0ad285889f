"""What an operator does to a deployment: status, commands and a warm start."""
