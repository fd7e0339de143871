"""The kinds of failure. Status codes are the server's business."""


class LasttokenError(Exception):
    """A failure whose message is written for the user. `field` is the part of the request that it is about."""

    error_type = "error"

    def __init__(self, message: str = "", field: str | None = None) -> None:
        super().__init__(message)
        self.field = field

    def __str__(self) -> str:
        return f"{self.field}: {super().__str__()}" if self.field else super().__str__()


class InvalidInput(LasttokenError, ValueError):
    """A request, setting or file that would fail again unchanged. The message names the cause."""

    error_type = "validation"


class ContextExceeded(InvalidInput):
    """A prompt that leaves the model no room."""


class TooLarge(InvalidInput):
    """Input past a stated size limit."""


class NotFound(InvalidInput):
    error_type = "not_found"


class Conflict(InvalidInput):
    """The thing exists already, or is in a state that does not allow the action."""

    error_type = "conflict"


class NonFiniteOutput(InvalidInput):
    """The model overflowed on this input, and would again."""

    error_type = "generation"


class Unauthorized(LasttokenError):
    error_type = "unauthorized"


class Overloaded(LasttokenError):
    """The queue is full; the same request can succeed later."""

    error_type = "overloaded"


class Unavailable(LasttokenError):
    """The model is still loading, or the engine has stopped."""

    error_type = "unavailable"


class Cancelled(LasttokenError):
    """The caller gave the request up."""

    error_type = "incomplete_generation"


class StepFailed(LasttokenError):
    """The model raised while this request was in its batch."""

    error_type = "generation"


class LoadFailed(LasttokenError):
    """The model does not exist, does not fit or cannot run as configured."""

    error_type = "load"


def one_line(error: BaseException) -> str:
    """The first line of a library's message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
