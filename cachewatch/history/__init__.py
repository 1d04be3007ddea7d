"""What changed, and how things stood at a past moment.

Programs use `open_cache(history=...)`, `cache.at` and `cache.history`.
"""
