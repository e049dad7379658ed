"""The three tools, `explain`, `check` and `benchmark`, and their views as text, HTML and pictures."""
