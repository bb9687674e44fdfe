"""An agent's open tasks. A task is the only owner of its state, and stores each step first."""
