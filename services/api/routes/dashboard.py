"""What the dashboard shows beside a job's plain records: charts, settings and pictures."""

from functools import lru_cache
from pathlib import Path as FilePath
from typing import Annotated

from fastapi import HTTPException, Path, Query
from fastapi.responses import FileResponse

from paceline.services.api.plane import LARGEST, Folder, v1_router
from paceline.services.dashboard.charts import Charts, RunCharts
from paceline.services.dashboard.settings import Settings, read_settings
from paceline.services.run.folder import RunFolder

router = v1_router(404)
Step = Annotated[int | None, Query(ge=0, le=LARGEST)]
_JPEG = {"description": "The picture.", "content": {"image/jpeg": {"schema": {"type": "string"}}}}


@router.get("/jobs/{id}/charts")
def get_charts(folder: Folder, first: Step = None, last: Step = None) -> Charts:
    """Get a curve of at most 400 points for every logged figure. In a longer run, `first` and `last` give
    those points to a range of steps."""
    is_whole = first is None and last is None
    steps = None if is_whole else (first or 0, LARGEST if last is None else last)
    return _charts_of(folder.path).read(steps)


@lru_cache(maxsize=64)
def _charts_of(path: FilePath) -> RunCharts:
    return RunCharts(RunFolder(path))


@router.get("/jobs/{id}/settings")
def get_settings(folder: Folder) -> Settings:
    """Get every key of the job, as its latest start applied them."""
    return read_settings(folder)


@router.get("/jobs/{id}/pictures/{name}", response_class=FileResponse, responses={200: _JPEG})
def get_picture(folder: Folder, name: Annotated[str, Path(pattern=r"^[0-9a-f]{32}$")]) -> FileResponse:
    """Get a thumbnail that a sample's `pictures` names."""
    path = RunFolder(folder.path.resolve()).picture(name)
    if not path.is_file() or path.resolve() != path:  # No link is followed.
        raise HTTPException(404, "the job has no picture of this name")
    return FileResponse(path, media_type="image/jpeg")
