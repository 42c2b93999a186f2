"""Attention that stays within segments."""
