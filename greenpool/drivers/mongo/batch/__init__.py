"""`batch=True`: merges concurrent greenlets' small operations."""
