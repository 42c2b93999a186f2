"""Crossing between torch and JAX, and between torch and its compiler."""
