"""Writing the chosen examples into the arrays of a batch."""
