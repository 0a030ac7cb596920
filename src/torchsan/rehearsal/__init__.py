"""Undo what a rehearsal does to the user's files.

Each change is announced before it is made: by the kernel (`syscalls`), or failing that by Python (`audit`). The
`keeper` saves what the change would destroy, and notes it in the `undo_log`. At the end, `undo` puts it all back.
`guard` ties these together for one rehearsal, and `recovery` finishes one that was killed.
"""
