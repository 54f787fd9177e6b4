"""What the host knows about a model's size: its config, how to downscale it, and how much memory it needs."""
