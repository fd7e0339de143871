"""The job table, its supervisor and its workers."""
