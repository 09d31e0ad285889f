"""Reads what earlier releases stored, and gives it the form of today."""
