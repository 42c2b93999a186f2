"""The torch front ends."""
