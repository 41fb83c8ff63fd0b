"""The front end's loop, and the supervision of workers."""
