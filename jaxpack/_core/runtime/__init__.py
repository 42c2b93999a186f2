"""What concerns the process and other libraries, and not packing."""
