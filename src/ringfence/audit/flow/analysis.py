"""Runs the steps of the analysis in their order, and holds what each found."""

from ringfence.audit.facts import Facts
from ringfence.audit.flow.aliases import Aliases
from ringfence.audit.flow.calls import CallGraph
from ringfence.audit.flow.lifetimes import Lifetimes
from ringfence.audit.flow.names import Program
from ringfence.audit.flow.origins import Origins
from ringfence.audit.flow.phases import Phases
from ringfence.audit.flow.readers import Readers


class Analysis:
    def __init__(self, program: Program, facts: Facts) -> None:
        self.program, self.facts = program, facts
        self.has_coroutines = any("awaits" in each.marks for each in facts.functions)
        self.graph = CallGraph(program, facts)
        program.link(facts.uses)
        self.graph.link_methods(facts)
        self.phases = Phases(self.graph, facts)
        self.lifetimes = Lifetimes(self.graph, self.phases, facts)
        self.aliases = Aliases(self.graph, self.phases, self.lifetimes)
        self.origins = Origins(self.graph, self.phases, self.lifetimes, facts)
        self.readers = Readers(self.graph, facts)
