"""The worker's role: it joins its users' events and publishes their lists."""
