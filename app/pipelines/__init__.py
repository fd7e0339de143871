"""One plain function per job."""
