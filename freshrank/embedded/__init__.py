"""The embedded shell: the whole core in one process, with no broker."""
