"""The FastAPI application: routes, Prometheus metrics and request limits."""

import asyncio
import hmac
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import faiss
import torch
from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from chronorec.events.errors import UserError
from chronorec.events.schema import ReadOptions
from chronorec.serving.http import schemas
from chronorec.serving.http.model_reloader import ModelReloader
from chronorec.serving.pipeline.explanation import BestTimesResult, Explanation
from chronorec.serving.recommender import RequestStatistics

T = TypeVar("T")

_UNAUTHENTICATED_PATHS = ("/health", "/ready")
_MODEL_PATHS = ("/recommend", "/explain", "/when")
_LATENCY_BUCKETS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


def build_app(model: ModelReloader, ranker: ModelReloader | None, token: str | None) -> FastAPI:
    # `HTTPBearer` only declares the token in OpenAPI. `_RequestMiddleware` verifies it before the body is read.
    app = FastAPI(title="Chronorec", dependencies=[Depends(HTTPBearer(auto_error=False))] if token else [])
    metrics = _Metrics([model, *([ranker] if ranker else [])])
    app.add_middleware(_RequestMiddleware, token=token, latency=metrics.latency)
    executor = ThreadPoolExecutor(len(os.sched_getaffinity(0)), initializer=_limit_compute_threads)

    async def run_in_executor(function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(executor, function)

    # Each `name` determines the route's OpenAPI operationId, which generated clients depend on.
    @app.post("/recommend", name="recommend", response_model=schemas.RecommendResponse)
    async def post_recommend(body: schemas.RecommendRequest) -> Response:
        """Return each user's top items."""
        recommender, reranker, statistics = model.current, ranker.current if ranker else None, RequestStatistics()

        def build_response() -> Response:
            pipeline = recommender.create_pipeline(body.seen, body.diversity, reranker, body.allow, body.block)
            tables = recommender.stream_recommendations(
                body.dump_events(), body.top, body.at, pipeline, statistics, ReadOptions(), may_use_gpu=False
            )
            rows = [row for table in tables for row in table.to_pylist()]
            metrics.users_without_history.inc(statistics.users_without_history)
            metrics.unknown_items.inc(statistics.dropped["unknown item"])
            counts = {"users_without_history": statistics.users_without_history, "dropped": +statistics.dropped}
            return JSONResponse({"version": recommender.version, "recommendations": rows, **counts})

        return await run_in_executor(build_response)

    @app.post("/explain", name="explain")
    async def post_explain(body: schemas.ExplainRequest) -> Explanation:
        """Return one user's interests."""
        return await run_in_executor(lambda: model.current.explain(body.dump_events(), top=body.top, at=body.at))

    @app.post("/when", name="when")
    async def post_when(body: schemas.BestTimesRequest) -> BestTimesResult:
        """Return the best hours for one user and one item. If a reranker is configured, it scores them."""
        recommender = (ranker or model).current
        return await run_in_executor(
            lambda: recommender.when(body.dump_events(), body.item_id, None, body.top, body.at, body.days)
        )

    @app.get("/health", name="health")
    async def get_health() -> dict[str, str]:
        return {"status": "alive"}

    @app.get("/ready", name="ready")
    async def get_readiness() -> dict[str, str]:
        """Return the served version. The server starts listening only after a model is loaded."""
        return {"status": "ready", "version": model.current.version}

    @app.get("/metrics", name="prometheus", response_class=Response)
    async def get_metrics() -> Response:
        return Response(metrics.render_text(), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(UserError)
    async def handle_user_error(request: Request, error: UserError) -> Response:
        return JSONResponse({"detail": str(error)}, 422)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        first_error = error.errors()[0]  # FastAPI's default response echoes the entire input
        return JSONResponse(
            {"detail": ascii(f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}")[1:-1]}, 422
        )

    return app


def _limit_compute_threads() -> None:
    """Disable intra-op parallelism: requests run concurrently, and each is too small to benefit from it."""
    torch.set_num_threads(1)
    faiss.omp_set_num_threads(1)


class _Metrics:
    def __init__(self, reloaders: list[ModelReloader]) -> None:
        self.reloaders, self.registry = reloaders, CollectorRegistry()
        options: dict[str, Any] = {"namespace": "chronorec", "registry": self.registry}
        self.latency = Histogram(
            "request_seconds", "Request latency", ["path", "status"], buckets=_LATENCY_BUCKETS, **options
        )
        self.users_without_history = Counter("users_without_history", "Users served the popularity fallback", **options)
        self.unknown_items = Counter("unknown_items", "Events with an item unknown to the model", **options)
        self.version = Gauge("model", "1 for each version being served", ["source", "version"], **options)
        swaps = Gauge("model_swaps", "New model versions loaded", **options)
        swaps.set_function(lambda: sum(reloader.swap_count for reloader in reloaders))
        failures = Gauge("model_failures", "Failed polls or loads of a new model version", **options)
        failures.set_function(lambda: sum(reloader.failure_count for reloader in reloaders))

    def render_text(self) -> bytes:
        self.version.clear()
        for reloader in self.reloaders:
            self.version.labels(reloader.source, reloader.current.version).set(1)
        return generate_latest(self.registry)


class _RequestMiddleware:
    """Enforce the bearer token, the concurrency limit and the body's size and time limits, and record latency."""

    def __init__(self, app: ASGIApp, token: str | None, latency: Histogram) -> None:
        self.app, self.token, self.latency = app, token, latency
        self.active_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start_time, status, received_bytes = time.perf_counter(), 500, 0
        too_large_detail = f"The request body must be at most {schemas.MAX_BODY_BYTES:,} bytes."

        async def receive_with_limits() -> Message:  # a chunked body has no Content-Length
            nonlocal received_bytes
            try:
                async with asyncio.timeout(start_time + schemas.BODY_TIMEOUT_SECONDS - time.perf_counter()):
                    received_bytes += len((message := await receive()).get("body", b""))
            except TimeoutError:
                detail = f"The request body must arrive within {schemas.BODY_TIMEOUT_SECONDS} seconds."
                raise HTTPException(408, detail, {"Connection": "close"}) from None
            if received_bytes > schemas.MAX_BODY_BYTES:
                raise HTTPException(413, too_large_detail)
            return message

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        headers, handler, is_model_request = Headers(scope=scope), self.app, scope["path"] in _MODEL_PATHS
        if is_model_request and self.active_requests >= schemas.MAX_ACTIVE_REQUESTS:
            detail = f"{schemas.MAX_ACTIVE_REQUESTS:,} requests are already in progress."
            handler = JSONResponse({"detail": detail}, 503, {"Retry-After": "1"})
        if int(headers.get("content-length", 0)) > schemas.MAX_BODY_BYTES:
            handler = JSONResponse({"detail": too_large_detail}, 413)
        if scope["path"] not in _UNAUTHENTICATED_PATHS and not self._is_authorised(headers):
            handler = JSONResponse(
                {"detail": "Send the token in the header 'Authorization: Bearer TOKEN'."},
                401,
                {"WWW-Authenticate": "Bearer"},
            )
        self.active_requests += is_model_request
        try:
            return await handler(scope, receive_with_limits, send_and_record_status)
        finally:
            self.active_requests -= is_model_request
            if is_model_request:
                self.latency.labels(scope["path"], status).observe(time.perf_counter() - start_time)

    def _is_authorised(self, headers: Headers) -> bool:
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        return not self.token or (
            scheme.lower() == "bearer" and hmac.compare_digest(credentials.encode(), self.token.encode())
        )
