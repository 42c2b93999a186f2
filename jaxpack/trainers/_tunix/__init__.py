"""The adapter for tunix. It is imported only when its target is given."""
