"""examples/notebook.ipynb, in a real kernel."""

import asyncio
import re

import nbformat
from nbclient import NotebookClient

from tests.manual import ROOT
from tests.services.jobs import records
from tests.tiny import TEMPLATE, make_tokenizer, save_model
from tests.warm_python import hook_variables

STEPS = 25
EDITED = 'digits.add("x")'


def executed(folder, model, *, is_interrupted=False):
    """Returns each cell's output. The notebook's last cell runs once more, with an edited reward."""
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", 4)
    notebook.cells[1].source = f"MODEL, STEPS, RATE = {str(model)!r}, {STEPS}, 3e-3"
    notebook.cells.append(nbformat.v4.new_code_cell(f"{EDITED}\n{notebook.cells[-1].source}"))
    client = NotebookClient(
        notebook, allow_errors=True, timeout=300, resources={"metadata": {"path": folder}}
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


def test_a_notebook_trains_saves_when_interrupted_and_resumes_in_a_new_kernel(
    tmp_path, monkeypatch, warm_executable
):
    for name, value in (hook_variables(warm_executable) | {"CUDA_VISIBLE_DEVICES": ""}).items():
        monkeypatch.setenv(name, value)
    model, run = save_model(tmp_path / "model", "llama-tied", 0), tmp_path / "runs" / "digits"
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(model)

    trained, edited = executed(tmp_path, model, is_interrupted=True)
    assert "KeyboardInterrupt" in trained, trained
    saved = int(re.search(r"resumes after step (\d+)", trained)[1])
    assert 1 <= saved < STEPS
    assert re.search(r"BadInput: .*would change what it learns:\s+other code in functions.pkl", edited), (
        edited
    )

    trained, _ = executed(tmp_path, model)
    assert f"resuming after step {saved}" in trained, trained
    assert re.search(rf"100%.* {STEPS}/{STEPS} .*reward=", trained)
    assert trained.endswith("succeeded\n")
    assert [each["step"] for each in records(run, "metrics")] == list(range(1, STEPS + 1))
    rewards = [each["reward_mean"] for each in records(run, "metrics")]
    assert sum(rewards[-3:]) > 2 * sum(rewards[:3]) > 0
    assert len(list((run / "inputs").iterdir())) == 3  # The refused function has left nothing.
