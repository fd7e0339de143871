"""Goes once its importers have switched."""

# ruff: noqa: F401
from ..core.strict import FilledText, Integer, JsonObject, Neutral, Number, Seed, Strict, Text, describe, parse, refusal
from .messages import CalledFunction, Function, Message, TextPart, Tool, ToolCall
from .options import Answer, AnyPosition, Position, SamplingOptions, TemplateOptions, TokenId, TokenIds
from .reply import FinishReason, PredictReply, Score, Vector
from .request import Input, Parameters, PredictRequest, input_seeds
