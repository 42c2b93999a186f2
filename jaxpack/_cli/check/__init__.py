"""`python -m jaxpack check`: run every kernel and route of this machine against a plain loop."""
