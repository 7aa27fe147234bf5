"""examples/notebook.ipynb, in a real kernel."""

import asyncio
import re
import uuid

import nbformat
import pytest
from nbclient import NotebookClient
from traitlets.config import Config

from tests.manual import ROOT
from tests.services.jobs import records
from tests.warm_python import hook_variables

STEPS = 10
EDITED = 'digits.add("x")'


def executed(folder, model, *, is_interrupted=False):
    """Returns each cell's output. The notebook's last cell runs once more, with an edited reward."""
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", 4)
    notebook.cells[1].source = f"MODEL, STEPS, RATE = {str(model)!r}, {STEPS}, 3e-3"
    notebook.cells.append(nbformat.v4.new_code_cell(f"{EDITED}\n{notebook.cells[-1].source}"))
    # Jupyter chooses its TCP ports long before the kernel binds them, and another test may take one.
    config = Config({"KernelManager": {"transport": "ipc", "ip": f"/tmp/kernel-{uuid.uuid4().hex}"}})
    limits = {"timeout": 300, "startup_timeout": 300, "iopub_timeout": 300}
    client = NotebookClient(
        notebook, allow_errors=True, resources={"metadata": {"path": folder}}, config=config, **limits
    )

    async def interrupt():
        while not (metrics := folder / "runs/digits/metrics.jsonl").exists() or not metrics.stat().st_size:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        await client.km.interrupt_kernel()

    async def run():
        interrupting = asyncio.create_task(interrupt() if is_interrupted else asyncio.sleep(0))
        await client.async_execute()
        interrupting.cancel()

    asyncio.run(run())
    return [
        "".join(output.get("text") or f"{output.ename}: {output.evalue}" for output in cell.outputs)
        for cell in notebook.cells[-2:]
    ]


@pytest.fixture(autouse=True)
def warm_workers(monkeypatch, warm_executable):
    for name, value in (hook_variables(warm_executable) | {"CUDA_VISIBLE_DEVICES": ""}).items():
        monkeypatch.setenv(name, value)


def test_a_notebook_trains_with_a_lambda_on_rows_in_memory(tmp_path, tiny):
    trained, _ = executed(tmp_path, tiny())
    assert re.search(rf"100%.* {STEPS}/{STEPS} .*reward=", trained), trained
    assert trained.endswith("succeeded\n")
    first, *_, last = records(tmp_path / "runs" / "digits", "metrics")
    assert first["reward_mean"] < 0.3 < 0.8 < last["reward_mean"]


@pytest.mark.full
def test_an_interrupt_saves_and_a_new_kernel_resumes_unless_the_reward_has_changed(tmp_path, tiny):
    trained, edited = executed(tmp_path, tiny(), is_interrupted=True)
    assert "KeyboardInterrupt" in trained, trained
    saved = int(re.search(r"resumes after step (\d+)", trained)[1])
    assert 1 <= saved < STEPS
    assert re.search(r"BadInput: .*what it learns:\s+other code in functions.pkl", edited), edited

    trained, _ = executed(tmp_path, tiny())
    assert f"resuming after step {saved}" in trained, trained
    run = tmp_path / "runs" / "digits"
    assert [each["step"] for each in records(run, "metrics")] == list(range(1, STEPS + 1))
    assert len(list((run / "inputs").iterdir())) == 3  # The refused function has left nothing.
