"""The server's addresses."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Annotated, Any

import msgspec
from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from regraft.api.classifier import DEFAULT_TOP_K, Classifier
from regraft.api.prediction import Failure
from regraft.deploy.gate import Gate
from regraft.deploy.limits import Limits
from regraft.deploy.metrics import Metered, Metrics
from regraft.deploy.schemas import Explanation, Prediction, takes_an_image
from regraft.deploy.service import Service
from regraft.errors import ImageError
from regraft.version import __version__

TopK = Annotated[int, Query(ge=1, description="How many classes to list under `top`.")]

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def build_app(model: Classifier, limits: Limits, token: str | None, local_only: bool) -> FastAPI:
    gate = Gate(limits, token, local_only)
    metrics = Metrics(lambda: gate.in_flight)
    service = Service(model, limits, metrics)
    app = FastAPIOffline(
        title="regraft",
        summary="An image classifier.",
        version=__version__,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},  # or the page reports to Swagger's makers
        exception_handlers={HTTPException: _refused, RequestValidationError: _invalid},
    )
    app.add_middleware(Metered, metrics=metrics)

    async def authorise(request: Request) -> None:
        gate.authorise(request)

    # HTTPBearer is here to put the token in the OpenAPI document.
    guarded = [Depends(authorise), *([Depends(HTTPBearer(auto_error=False))] if token else [])]

    async def answer(request: Request, top_k: int, explain: bool) -> Response:
        with gate.place_in_queue():
            name, content = await gate.upload(request)
            try:
                return _json(await service.answer(name, content, top_k, explain))
            except ImageError as error:
                return _json(Failure(name, error.reason).record(), 422)

    @app.post("/predict", dependencies=guarded, **takes_an_image(Prediction))
    async def predict(request: Request, top_k: TopK = DEFAULT_TOP_K) -> Response:
        """Classify one image."""
        return await answer(request, top_k, explain=False)

    @app.post("/explain", dependencies=guarded, **takes_an_image(Explanation))
    async def explain(request: Request, top_k: TopK = DEFAULT_TOP_K) -> Response:
        """Classify one image, and show where the evidence lies."""
        return await answer(request, top_k, explain=True)

    @app.get("/model", dependencies=guarded, summary="Model")
    async def describe() -> dict[str, Any]:
        """The classes and the backbone."""
        manifest = model.manifest
        return {
            "classes": manifest.classes,
            "names": [manifest.display_names.get(label, label) for label in manifest.classes],
            "multilabel": manifest.multilabel,
            "backbone": manifest.backbone,
        }

    @app.get("/metrics", dependencies=guarded, response_class=Response, summary="Metrics")
    async def report() -> Response:
        """Counts and timings in Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        """Answers once the model is ready. Needs no token."""
        return {"status": "ok", "needs_token": token is not None}

    for path, (name, media_type) in _PAGE.items():
        _add_file(app, path, name, media_type)
    return app


def _add_file(app: FastAPI, path: str, name: str, media_type: str) -> None:
    content = (files("regraft.deploy") / "page" / name).read_bytes()

    @app.get(path, include_in_schema=False)
    async def file() -> Response:
        return Response(content, media_type=media_type, headers=_PAGE_HEADERS)


def _json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


async def _refused(_request: Request, error: HTTPException) -> Response:
    return _json({"error": error.detail}, error.status_code, error.headers)


async def _invalid(_request: Request, error: RequestValidationError) -> Response:
    return _json({"error": " ".join(f"{item['loc'][-1]}: {item['msg']}." for item in error.errors())}, 422)
