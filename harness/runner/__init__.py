"""From a benchmark and a method to a record or a saved model."""
