"""The server's requests and answers, as its OpenAPI document describes them."""

from typing import Any

from pydantic import BaseModel, Field

from regraft.deploy.gate import FIELD


class Choice(BaseModel):
    label: str = Field(description="The class, as the training data spells it.")
    name: str | None = Field(None, description="Its readable name, where the data gave one.")
    probability: float


class Prediction(BaseModel):
    path: str | None = Field(description="The name of the uploaded file.")
    label: str | None = Field(None, description="The answer of a single-label model.")
    labels: list[str] | None = Field(None, description="The answer of a multi-label model; possibly empty.")
    probability: float
    top: list[Choice]
    unfamiliar: bool = Field(description="The image is unlike the training images: trust the answer less.")


class Explanation(Prediction):
    heatmap: list[list[float]] = Field(description="Rows of evidence for the likeliest class, from 0 to 1.")
    window: list[float] = Field(
        description="What it covers: left, top, right, bottom, as shares of the image."
    )
    picture: str = Field(description="The upright image, shrunk, as a JPEG data URL.")


class Refusal(BaseModel):
    error: str = Field(description="The cause.")


_REFUSALS = {
    400: "The request is malformed.",
    401: "The token is missing or wrong.",
    408: "The upload took too long.",
    413: "The upload is too large.",
    422: "There is no image, or it cannot be read.",
    503: "The queue is full.",
}


def takes_an_image(answer: type[Prediction]) -> dict[str, Any]:
    """The arguments that describe a route which reads its upload by itself."""
    file = {"type": "string", "format": "binary"}
    form = {"type": "object", "required": [FIELD], "properties": {FIELD: file}}
    refusals = {status: {"model": Refusal, "description": text} for status, text in _REFUSALS.items()}
    return {
        "responses": {200: {"model": answer}, **refusals},
        "openapi_extra": {
            "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": form}}}
        },
    }
