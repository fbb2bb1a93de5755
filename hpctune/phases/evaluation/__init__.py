"""Scoring a method on labelled traces that it was not trained on."""
