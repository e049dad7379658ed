"""Times `cinnjax.fuse` beside its peers. Run `python -m benchmarks --help`."""
