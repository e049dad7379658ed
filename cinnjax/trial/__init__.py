"""Runs compiled versions of a program against each other: their results, and their times."""
