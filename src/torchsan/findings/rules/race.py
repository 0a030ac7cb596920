"""Rules for work on a stream, a copy or a collective that is used before it is known to have ended."""
