from tests.driver import feed, new_feed

__all__ = ["feed", "new_feed"]
