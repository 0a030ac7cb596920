"""Stand-ins for packages that need a real GPU."""
