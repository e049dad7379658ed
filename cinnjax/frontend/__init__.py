"""The front half: finds the groups in a jaxpr, and replaces each by a call when JAX lowers it."""
