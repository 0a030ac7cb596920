"""NaN, infinities and exploding scale: what the watch has found, in words."""
