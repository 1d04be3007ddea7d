"""What `status`, `get`, `watch`, `wait` and `record` do, against a daemon or on a cache of their own.

`--help` imports `options` alone, so this file imports nothing.
"""
