"""Each user's record, and the join that runs over it."""
