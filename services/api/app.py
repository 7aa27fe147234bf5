"""The FastAPI application: the routes behind their guard, with every error as one message."""

from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from protocol.errors import BadInput, JobFailed
from protocol.job_file import describe_problems
from services.api.access import AccessGuard
from services.api.routes import job_routes
from services.api.runner import JobRunner
from services.api.schemas import Health
from services.api.store import JobStore


def make_app(store: JobStore, runner: JobRunner, token: str | None) -> FastAPI:
    app = FastAPI(
        title="Paceline",
        version=version("paceline"),
        docs_url=None,  # Both documentation pages load their scripts from a CDN.
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_middleware(AccessGuard, token=token)
    app.include_router(job_routes(store, runner))

    @app.get("/healthz")
    async def health() -> Health:
        return Health()

    @app.exception_handler(RequestValidationError)
    async def refuse_invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        # FastAPI starts each location with the part of the request, such as "body".
        problems = [problem | {"loc": problem["loc"][1:]} for problem in error.errors()]
        return JSONResponse({"detail": describe_problems(problems)}, 422)

    @app.exception_handler(BadInput)  # Here it means a damaged run folder, which is no fault of the client.
    @app.exception_handler(JobFailed)
    @app.exception_handler(OSError)
    async def report_failure(request: Request, error: Exception) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 500)

    return app
