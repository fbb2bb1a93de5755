"""Call stacks and loop counters, read from the memory of a running CPython."""
