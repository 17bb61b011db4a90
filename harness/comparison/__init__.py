"""`harness compare`: rank methods on a user's images, and save the best model."""
