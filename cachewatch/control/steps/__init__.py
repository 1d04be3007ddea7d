"""Steps: the parts of a reconciler, run in the order of their requirements and undone in reverse."""
