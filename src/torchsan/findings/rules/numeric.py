"""NaN, infinities, and scale that explodes."""
