"""Entry points of the isolated processes that touch a GPU."""
