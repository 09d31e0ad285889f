"""From examples to weights: the trainer and the guards on what it learns."""
