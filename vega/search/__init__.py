"""Search spaces, and the algorithms that choose points in them. Nothing here starts a process or writes a file."""
