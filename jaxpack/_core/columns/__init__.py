"""Embed the columns of a batch (query, positive, negatives) in few forward passes.

Every decision is made once, against `entries.ColumnBackend`. Each front end supplies only the array
operations.
"""
