"""The inputs on which each kernel is held to its reference, at start-up and in tests."""
