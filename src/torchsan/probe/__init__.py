"""What a watched process does, told as happenings. The probe works on the CPU, on virtual GPUs and on real ones."""
