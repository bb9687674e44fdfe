"""The words that every other folder uses: kinds and verbs, steps, JSON values and errors."""
