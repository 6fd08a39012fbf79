"""The observation, action and reward of every decision of a run, by class."""

from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from ...agents import Transition
from ...envs import Column
from ...trainers.core.errors import InputError
from ..storage.run_directory import RunDirectory

OUTCOME_COLUMNS = "rank", "pasted", "reward"
OBSERVATION_COLUMNS = tuple(column.name.lower() for column in Column)


class Trajectory:
    def __init__(self, state_column_names: Sequence[str], class_count: int) -> None:
        self.columns = [*OUTCOME_COLUMNS, *OBSERVATION_COLUMNS, *state_column_names]
        self._row_shape = class_count, len(self.columns)
        self._steps: list[int] = []
        self._rows: list[np.ndarray] = []

    def append_transition(self, transition: Transition) -> None:
        """Store a decision. Without a ranking, the rank of every class is stored as 0."""
        info, ranking = transition.info, transition.ranking
        rank = np.zeros(self._row_shape[0]) if ranking is None else np.argsort(ranking) + 1
        observed = transition.observation[:, : len(self.columns) - len(OUTCOME_COLUMNS)]
        self._steps.append(info["step"])
        row = np.column_stack([rank, info["pasted"], info["vector_reward"], observed])
        self._rows.append(row.astype(np.float32))

    def write_file(self, directory: RunDirectory) -> None:
        state = self.state_dict()
        with directory.output.open_file(directory.trajectory_file) as file:
            np.savez(file, columns=self.columns, steps=state["steps"], values=state["values"])

    def state_dict(self) -> dict[str, Tensor]:
        values = np.array(self._rows, np.float32).reshape(-1, *self._row_shape)
        return {"steps": torch.tensor(self._steps), "values": torch.from_numpy(values)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._steps, self._rows = state["steps"].tolist(), list(state["values"].numpy())


def read_trajectory(path: Path) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return the steps (T,), the values (T, classes, columns) and the column names."""
    try:
        with np.load(path) as arrays:
            return arrays["steps"], arrays["values"], arrays["columns"].tolist()
    except (BadZipFile, EOFError, KeyError, ValueError) as error:
        raise InputError(f"{path}: damaged, or not written by Squall") from error
