"""`packed`, a small compiler. Each package here imports only those before it.

trace/      turns a call into a graph
rules/      holds all that is known of each primitive
analysis/   decides what runs packed, in passes that each return a frozen table
run/        computes the arrays, and beside them which entries are exact
"""
