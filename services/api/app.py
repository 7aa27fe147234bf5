"""The FastAPI application: the routes behind their guard, with every error as one message."""

import sqlite3
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from paceline.protocol.config.job_file import describe_problems
from paceline.protocol.errors import BadInput, JobFailed
from paceline.protocol.redaction import redact
from paceline.services.api.access import AccessGuard
from paceline.services.api.plane import ControlPlane
from paceline.services.api.routes import dashboard, exports, files, jobs, monitoring, records, stream

_DASHBOARD = Path(__file__).parent.parent / "dashboard" / "static"


def make_app(plane: ControlPlane, token: str | None) -> FastAPI:
    app = FastAPI(
        title="Paceline",
        version=version("paceline"),
        docs_url=None,  # Both documentation pages load their scripts from a CDN.
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.plane = plane
    app.add_middleware(AccessGuard, token=token)
    app.add_middleware(monitoring.RequestTimer)
    for routes in (jobs, files, records, dashboard, exports, stream, monitoring):
        app.include_router(routes.router)
    app.mount("/static", StaticFiles(directory=_DASHBOARD))

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(_DASHBOARD / "index.html")

    @app.exception_handler(RequestValidationError)
    async def refuse_invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        # FastAPI starts each location with the part of the request, such as "body".
        problems = [problem | {"loc": problem["loc"][1:]} for problem in error.errors()]
        return JSONResponse({"detail": redact(describe_problems(problems))}, 422)

    @app.exception_handler(BadInput)  # Here it means a damaged run folder, which is no fault of the client.
    @app.exception_handler(JobFailed)
    @app.exception_handler(OSError)
    @app.exception_handler(sqlite3.Error)
    async def report_failure(request: Request, error: Exception) -> JSONResponse:
        return JSONResponse({"detail": redact(str(error))}, 500)

    return app
