"""What an integration is written with: `KyvvuRunner`, `Turn` and `Call`."""
