"""Decides how loop nests run: which loops get the lanes and the threads, and which are cut or unrolled."""
