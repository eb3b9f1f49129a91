"""Pure functions from arrays to figures and findings. Never imports torch."""
