"""What a model is made of, and whether it is exact when packed."""
