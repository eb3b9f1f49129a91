"""Arguments and terminal output only."""
