"""The commands of `python -m jaxpack`."""
