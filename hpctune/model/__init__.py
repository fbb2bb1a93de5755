"""The values that all other packages pass to each other."""
