"""Several trainers on one model: each learns its own users, and they combine their changes."""
