"""Failures, in terms that no dialect owns."""


class HttpError(Exception):
    """Ends a request. The dialect of its route gives it a shape, and may change the status."""

    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.field, self.code = status, message, field, code


def invalid(field: str, problem: str) -> HttpError:
    return HttpError(400, f"{field} {problem}", field)
