"""Record a run while refereeing its ops, and make capsules. Read `recorder` first. Only `compare` needs no torch."""
