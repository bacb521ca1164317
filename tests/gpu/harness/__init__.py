"""Runs checks, starts their programs, and reads their recordings."""
