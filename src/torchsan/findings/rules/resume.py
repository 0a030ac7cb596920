"""Rules for jobs that train otherwise after a restart."""
