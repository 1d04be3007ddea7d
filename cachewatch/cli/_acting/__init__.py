"""What the `jobs` and `pools` commands do. Both ask a running daemon."""
