"""The compiler's intermediate forms: expressions, the array graph and the loop IR."""
