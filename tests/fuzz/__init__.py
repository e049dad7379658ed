"""A fuzzer of whole programs. Run `python -m tests.fuzz --help`."""
