"""Re-keying: each partition copies what it reads of other partitions' users to their owners."""
