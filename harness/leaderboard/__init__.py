"""The published leaderboard: its records, their validation, and the pages rendered from them."""
