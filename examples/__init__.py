"""Programs that use jaxpack as you would. They are not part of the installed package."""
