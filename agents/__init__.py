"""Agents that rank the classes for ClassMix."""

from gymnasium.spaces import Box

from ..trainers.core.registry import Choice, Registry
from .base import Agent, Transition, run_decision
from .controls import Control, Oracle, Replay, RunContext, SameArea
from .heuristics import Ael, Balanced, Blda, Easiest, Hardest, NoRankingAgent, Random, Rare, Weakest
from .heuscm.agent import HeuSCM
from .rllib.agents import RllibFair, RllibPpo

__all__ = ["AGENTS", "Agent", "Choice", "Transition", "make_agent", "run_decision"]

AGENTS = Registry(
    "agent",
    Agent,
    {
        "none": NoRankingAgent,
        "random": Random,
        "hardest": Hardest,
        "easiest": Easiest,
        "rare": Rare,
        "weakest": Weakest,
        "ael": Ael,
        "blda": Blda,
        "balanced": Balanced,
        "heuscm": HeuSCM,
        "rllib-fair": RllibFair,
        "rllib-ppo": RllibPpo,
        "oracle": Oracle,
        "replay": Replay,
        "same-area": SameArea,
    },
)


def make_agent(settings: Choice, observation_space: Box, seed: int, run: RunContext) -> Agent:
    """Build the agent that `settings` names. Only a `Control` receives `run`."""
    agent = AGENTS.get_class(settings.name)(settings, observation_space, seed)
    if isinstance(agent, Control):
        agent.attach_run(run)
    return agent
