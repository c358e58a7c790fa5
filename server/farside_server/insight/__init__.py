"""What a worker says about itself: its description and its metrics."""
