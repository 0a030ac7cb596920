"""Rules for programs that run, and learn wrongly or not at all."""
