"""Triggers: a job for each time that an entity starts to match a filter. They are registered on a `Control`."""
