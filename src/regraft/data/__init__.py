"""What the user brought, as one table of images and labels, and then as pixels. Never imports torch."""
