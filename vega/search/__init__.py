"""Search spaces, and the algorithms that choose points in them. Nothing here touches a process or a file."""
