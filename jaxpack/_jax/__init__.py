"""The jitted front ends."""
