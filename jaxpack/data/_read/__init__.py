"""Reading examples from lists, arrays, datasets and frames."""
