"""`freshrank demo`: a simulated feed, and the loop that closes it over the core or a broker."""
