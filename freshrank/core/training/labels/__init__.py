"""Decides when a closed window's labels can be believed, however late or lossy the feedback."""
