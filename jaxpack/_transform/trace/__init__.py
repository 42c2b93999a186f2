"""From a call to a graph of operations."""
