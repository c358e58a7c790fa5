"""The worker, its clients' sessions, and the other workers that it sends to."""
