"""Record a run while refereeing its ops, and make capsules. Only `comparison` works without torch."""
