"""Tells whether a change made a crew better: cases, checks, judges, comparisons and reports."""

from crewgraph.evals.cases import Case, load_cases
from crewgraph.evals.results import Comparison, Report
from crewgraph.evals.suite import evaluate
from crewgraph.evals.trial import Trial

__all__ = ["Case", "Comparison", "Report", "Trial", "evaluate", "load_cases"]
