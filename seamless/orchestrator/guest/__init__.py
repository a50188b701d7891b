"""What the daemon can ask of a guest. Start at `guest`; `agent` is the kind of guest that runs our agent."""
