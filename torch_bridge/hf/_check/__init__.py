"""`check_packed`, which compares packed with padded on the user's own code and batch."""
