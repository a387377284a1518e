"""What every layer shares: rows, shardings, trees, and a traced program as a graph."""
