"""Faults of collectives that one rank can see alone. The others need every rank's log: see `supervisor.ranks`."""
