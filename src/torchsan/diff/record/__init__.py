"""Write a recording of a run. Read `recorder` first."""
