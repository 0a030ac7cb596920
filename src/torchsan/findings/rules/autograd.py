"""Rules for errors from the graph or the scaler, whose message hides the cause."""
