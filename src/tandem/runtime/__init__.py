"""The engine in the front end, and the worker process of each rank."""
