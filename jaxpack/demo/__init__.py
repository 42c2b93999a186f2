"""The command line, `python -m jaxpack`. Nothing here is public."""
