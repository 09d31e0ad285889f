"""What the rankers make of text and vectors; `docs/attributes.md` describes it."""
