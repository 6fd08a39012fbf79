"""Population-based training (PBT; Jaderberg et al., 2017) on Tune's scheduler."""

import random
from functools import partial
from typing import Any
from unittest import mock

from ray.tune.schedulers import PopulationBasedTraining, pbt

from ...trainers.core.errors import InputError
from ...trainers.core.seeding import make_rng
from .rungs import Rung
from .schedulers import RungScheduler, build_named_scheduler
from .space import round_value
from .trial_queue import TrialQueue

_DEFAULT_SCHEDULER = "ray.tune.schedulers:PopulationBasedTraining"


class PopulationScheduler(RungScheduler):
    """Tune's PBT synchronizes, ranks and perturbs the members. This class replaces the transfer.

    Tune's checkpoints need a file system that all nodes share, and whose credentials Tune would
    store. Instead, a member's specs name the donor runs, and the worker reads their snapshots.
    """

    def __init__(self, queue: TrialQueue) -> None:
        self.plan = plan = queue.runs.plan
        self._rng, self._steps = make_rng(plan.search.seed, "pbt"), list[int]()
        mutations = {
            key: getattr(domain, "categories", partial(domain.sample, random_state=self._rng))
            for key, domain in plan.ranges.items()
        }
        defaults = {"hyperparam_mutations": mutations, "perturbation_interval": 1, "synch": True}
        scheduler = build_named_scheduler(plan.search.scheduler or _DEFAULT_SCHEDULER, **defaults)
        is_pbt = isinstance(scheduler, PopulationBasedTraining)
        if not (is_pbt and scheduler._synch and scheduler._time_attr == "training_iteration"):
            raise InputError(
                "`search.pbt` needs a PopulationBasedTraining with synch=True and "
                "time_attr='training_iteration', so that the members are compared at the same step"
            )
        scheduler._checkpoint_or_exploit = self._exploit
        super().__init__(queue, scheduler)

    def _get_iteration(self, rung: Rung) -> int:
        # Synchronous PBT pauses forever if an iteration is skipped, as it is after a resume.
        self._steps += [] if rung.step in self._steps else [rung.step]
        return len(self._steps)

    def _remove_trial(self, tune_controller: Any, trial: Any, notify: Any) -> None:
        super()._remove_trial(tune_controller, trial, notify)
        self.scheduler._trial_state.pop(trial, None)

    def _exploit(self, trial: Any, _: Any, upper: list[Any], lower: list[Any]) -> None:
        # A member that failed has the objective 0.
        donors = [donor for donor in upper if self.results[donor]["objective"]]
        if not donors or (trial not in lower and self.results[trial]["objective"]):
            return
        donor, ranges = donors[self._rng.integers(len(donors))], self.plan.ranges
        # Tune perturbs with the global generator, which would make the sweep irreproducible.
        with mock.patch.object(pbt, "random", random.Random(self._rng.random())):
            config, _ = self.scheduler._get_new_config(trial, donor)
        values = {key: round_value(domain, float(config[key])) for key, domain in ranges.items()}
        state, donor_state = (self.queue.active[member.trial_id] for member in (trial, donor))
        step = self._steps[-1] - self.plan.base.source_steps
        initial = {"step": 0, "values": {key: donor.config[key] for key in ranges}}
        earlier = [change for change in donor_state.schedule or [initial] if change["step"] < step]
        state.schedule = [*earlier, {"step": step, "values": values}]
        state.donors = dict(zip(state.runs, donor_state.runs, strict=True))
        self.queue.write_specs(state)
        trial.set_config(trial.config | values)
