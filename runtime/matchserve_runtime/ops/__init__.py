"""The pipeline's operations: networks, and the staging around them in its CPU form and its GPU form."""
