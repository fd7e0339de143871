"""Describes request bodies that routes read themselves, which FastAPI cannot see in their signatures."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel


def request_body(model: type[BaseModel]) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


class DocumentedApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Moves the definitions that `request_body` brings along to where their references point."""
        document = super().openapi()
        for operations in document["paths"].values():
            for operation in operations.values():
                for content in operation.get("requestBody", {}).get("content", {}).values():
                    document["components"]["schemas"] |= content.get("schema", {}).pop("$defs", {})
        return document
