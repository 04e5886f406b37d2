"""One file for each cause. Each lists its experiments in `EXPERIMENTS`, and is found by lying here."""
