"""Resource pools, which share a capacity among jobs. Programs use the names that `cachewatch.control` exports."""
