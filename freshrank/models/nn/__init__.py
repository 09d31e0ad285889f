"""Parts that the networks share: embeddings, optimisers, whitening and losses."""
