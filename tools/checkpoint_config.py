"""An nbconvert config file that saves the notebook before each cell runs, and after a cell raises.

The grader's command writes no notebook after an exception or a timeout. With this file in JUPYTER_CONFIG_DIR, the same
command leaves checkpoint.ipynb there, with the index of the last started cell in its metadata.
"""

import json
from pathlib import Path
from typing import Any

CHECKPOINT_NAME = "checkpoint.ipynb"
CELL_INDEX_KEY = "last_started_cell"


def register_hooks(preprocessor_config: Any) -> None:
    def set_notebook(notebook: Any) -> None:
        state["notebook"] = notebook
        for cell in notebook.cells:
            if cell.cell_type == "code":  # A cell that never runs must not show the outputs of the author's own run.
                cell.update(outputs=[], execution_count=None)

    def save_checkpoint(cell_index: int, **_: Any) -> None:
        notebook = state["notebook"]
        content = {**notebook, "metadata": {**notebook.metadata, CELL_INDEX_KEY: cell_index}}
        temporary_path = Path(__file__).with_name("checkpoint.tmp")
        temporary_path.write_text(json.dumps(content))
        temporary_path.replace(temporary_path.with_name(CHECKPOINT_NAME))

    state: dict[str, Any] = {}
    preprocessor_config.on_notebook_start = set_notebook
    preprocessor_config.on_cell_execute = save_checkpoint
    preprocessor_config.on_cell_error = save_checkpoint


if "get_config" in globals():  # traitlets defines it when it loads a config file.
    register_hooks(globals()["get_config"]().ExecutePreprocessor)
