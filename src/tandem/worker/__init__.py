"""One rank: its start-up and its step. Import nothing here: a worker says Hello before it imports torch."""
