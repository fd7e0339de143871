"""A text corpus into overlapping training windows."""
