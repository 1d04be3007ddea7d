"""Durable jobs. Programs use the names that `cachewatch.control` exports."""
