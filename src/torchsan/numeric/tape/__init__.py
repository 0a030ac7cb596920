"""Record a step's calls, so that they can be replayed."""
