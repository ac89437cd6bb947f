"""Runtimes, and the hooks that give each task or request a scope."""
