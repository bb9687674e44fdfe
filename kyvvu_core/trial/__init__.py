"""Running a described path on a real runner, with no agent."""
