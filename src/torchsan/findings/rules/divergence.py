"""Two runs of one program disagree."""
