"""The ranking networks, each one torch module."""
