"""Runs compiled groups inside XLA programs, and keeps them from one process to the next."""
