"""Which examples share a row, and which rows a step. Stored positions depend on all of it."""
