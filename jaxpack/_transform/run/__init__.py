"""Running an analysed graph, and working out beside it which entries are exact."""
