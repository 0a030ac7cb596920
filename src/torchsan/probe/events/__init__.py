"""Everything that a check can subscribe to."""
