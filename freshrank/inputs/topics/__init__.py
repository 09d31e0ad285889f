"""A team's own topics, read as they are. `docs/connecting.md` describes the mapping."""
