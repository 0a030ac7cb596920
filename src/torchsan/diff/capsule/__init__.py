"""Cut a faulty call down, and store it so that it can be sent on."""
