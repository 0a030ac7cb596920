"""A tensor, generator or process on the wrong device."""
