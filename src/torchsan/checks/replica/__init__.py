"""Faults of replicas that one rank can see alone. The others take all logs: see `supervisor.ranks`."""
