"""Records a server's log-probabilities on a text, and measures how far another server departs from that record."""
