"""Common slips, named in words. Each file finds one construct on the tape, and lists `EXPERIMENTS`."""
