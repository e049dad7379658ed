"""Graph to loop nests: what is stored, which loops are shared, and how small each temporary can be."""
