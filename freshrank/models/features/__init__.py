"""From a user and an item to what a model reads: crosses, counters and dense inputs."""
