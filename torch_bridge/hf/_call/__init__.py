"""One packed call of a model, from its inputs to its outputs."""
