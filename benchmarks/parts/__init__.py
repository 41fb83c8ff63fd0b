"""The parts of the speed table. Each part is a function that takes a `Bench` and yields rows."""
