"""Find the user's frames, and read their source."""
