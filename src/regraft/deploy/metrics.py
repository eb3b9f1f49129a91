"""What a server has done, for Prometheus."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from regraft.api.prediction import Prediction


class Metrics:
    def __init__(self, in_flight: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "regraft_requests", "Requests answered.", ["path", "status"], registry=registry
        )
        self.seconds = Histogram("regraft_request_seconds", "Time to answer.", ["path"], registry=registry)
        self.batches = Histogram(
            "regraft_batch_images", "Images run together.", buckets=(1, 2, 4, 8, 16, 32), registry=registry
        )
        self._labels = Counter(
            "regraft_predictions", "Times each label was given.", ["label"], registry=registry
        )
        self._unfamiliar = Counter(
            "regraft_unfamiliar", "Images unlike the training images.", registry=registry
        )
        Gauge("regraft_queue_requests", "Requests being served.", registry=registry).set_function(in_flight)
        ProcessCollector(registry=registry)

    def count(self, prediction: Prediction) -> None:
        self._unfamiliar.inc(prediction.unfamiliar)
        for label in prediction.labels:
            self._labels.labels(label).inc()


class Metered:
    """Middleware that counts and times every request."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), 500

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            # The route, not the address asked for: clients could make up any number of those.
            path = getattr(scope.get("route"), "path", "other")
            self._metrics.requests.labels(path, status).inc()
            self._metrics.seconds.labels(path).observe(time.perf_counter() - start)
