"""The trainer as a Gymnasium environment. The import registers `ENV_ID` and `BOX_ENV_ID`."""

import gymnasium

from .action import Action
from .box import BoxCurriculumEnv
from .config import EnvConfig
from .curriculum import CurriculumEnv
from .measure import STATE_COLUMNS, StateColumn
from .observation.layout import Column
from .ranking_space import RankingSpace
from .rewards import REWARDS, Reward

__all__ = [
    "BOX_ENV_ID",
    "ENV_ID",
    "REWARDS",
    "STATE_COLUMNS",
    "Action",
    "BoxCurriculumEnv",
    "Column",
    "CurriculumEnv",
    "EnvConfig",
    "RankingSpace",
    "Reward",
    "StateColumn",
]

ENV_ID = "squall/Curriculum-v0"
BOX_ENV_ID = "squall/CurriculumBox-v0"

gymnasium.register(ENV_ID, entry_point=f"{CurriculumEnv.__module__}:CurriculumEnv")
gymnasium.register(BOX_ENV_ID, entry_point=f"{BoxCurriculumEnv.__module__}:BoxCurriculumEnv")
