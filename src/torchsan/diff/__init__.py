"""Record a run, check its ops against float64, and compare two runs. Read `record.recorder` first."""
