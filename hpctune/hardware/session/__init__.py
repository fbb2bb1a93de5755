"""A run's hold on the knobs: taking them, moving them, and checking that they obey."""
