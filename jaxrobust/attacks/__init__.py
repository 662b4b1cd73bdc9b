"""`attack`, and the pure functions that it is built from."""

from jaxrobust.attacks.api import attack
from jaxrobust.attacks.ascent import Attack
from jaxrobust.attacks.base import AttackMethod, Info, State, advance_state, make_initial_state
from jaxrobust.attacks.constraints import Ball
from jaxrobust.attacks.estimators import SPSA, EoT, Estimate, Medoid
from jaxrobust.attacks.losses import Loss
from jaxrobust.attacks.multi_targeted import MultiTargeted
from jaxrobust.attacks.parameter_search import SEARCHES
from jaxrobust.attacks.registry import ATTACKS
from jaxrobust.attacks.result import AttackResult
from jaxrobust.attacks.square import Square
from jaxrobust.attacks.task import AttackStream, Task, Victim
from jaxrobust.attacks.updates import AggMo, Ascent, Auto
from jaxrobust.defenses.bpda import bpda

__all__ = [
    "ATTACKS",
    "SEARCHES",
    "SPSA",
    "AggMo",
    "Ascent",
    "Attack",
    "AttackMethod",
    "AttackResult",
    "AttackStream",
    "Auto",
    "Ball",
    "EoT",
    "Estimate",
    "Info",
    "Loss",
    "Medoid",
    "MultiTargeted",
    "Square",
    "State",
    "Task",
    "Victim",
    "advance_state",
    "attack",
    "bpda",
    "make_initial_state",
]
