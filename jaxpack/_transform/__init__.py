"""`packed` and `explain`: run a padded JAX function without its padding."""
