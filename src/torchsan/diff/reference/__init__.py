"""Judge one call of an operator against float64."""
