"""The one check that every write and deletion passes, by route, job or command: whose a path is, and who uses it."""
