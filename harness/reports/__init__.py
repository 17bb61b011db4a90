"""Tables, figures and data frames for a paper, from a user's records."""
