"""Folders, archives and tables as people have them, read into samples."""
