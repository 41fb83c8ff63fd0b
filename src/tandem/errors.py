"""Errors whose text is written for the user: each names the cause and the cure."""


class TandemError(Exception):
    """A command cannot go on. The command line prints the message without a traceback."""


class RequestError(Exception):
    """One request is refused or has failed. `status` is the HTTP status that fits."""

    def __init__(self, message: str, *, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
