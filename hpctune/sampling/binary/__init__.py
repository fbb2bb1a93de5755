"""Reading ELF files: function names and unwind rules.

pyelftools parses a library's whole unwind table at once, which takes seconds. These modules decode only the
entries that samples reach. docs/benchmarks/sampling.md has the measurement.
"""
