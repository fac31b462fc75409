"""For testing crews and stores: a scripted model, a crash kit and a conformance suite."""

from crewgraph.testing.conformance import check_store
from crewgraph.testing.crashes import check_crashes
from crewgraph.testing.scripted import Call, ScriptedModel, using_models

__all__ = ["Call", "ScriptedModel", "check_crashes", "check_store", "using_models"]
