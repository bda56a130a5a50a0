"""A strategy that runs a task as a graph of subagents, reviews the results, and adds graphs for remaining work."""

import asyncio
import functools
from dataclasses import dataclass, field
from typing import Any, NoReturn

from pydantic import Field, PositiveInt

from dsh_cli.config.personas import load_named_persona
from dsh_cli.config.strategies import get_strategy_name
from dsh_cli.core.agent import Agent
from dsh_cli.core.agent_state import TurnState
from dsh_cli.core.call_info import CallInfo
from dsh_cli.core.errors import ToolError
from dsh_cli.core.events import Notice
from dsh_cli.core.persona import Persona
from dsh_cli.core.records import Call
from dsh_cli.host.context import Context
from dsh_cli.plugins.context import spill
from dsh_cli.plugins.delegation.workflow.limits import ScriptFunctions, WorkflowService
from dsh_cli.plugins.delegation.workflow.scheduler import (
    APPLY_CHANGES_HINT,
    SubagentResult,
    SubagentTask,
    WorkflowScheduler,
    cancel_tasks_on_exit,
)
from dsh_cli.plugins.planning import strategy
from dsh_cli.plugins.planning.graph import OUTPUT_PLACEHOLDER_PATTERN, GraphNode, GraphTask, TaskGraph
from dsh_cli.plugins.planning.plan_mode import is_plan_mode_enabled
from dsh_cli.util.text import format_count, truncate_line

inject = ("dsh:workflows",)  # The services that this plugin requires.

MAX_INPUT_CHARS = 30_000  # For each dependency's answer in the prompt of a node.
MAX_REPORT_CHARS = 50_000  # For all answers in the report of a round.

_USE_GRAPH_MESSAGE = "An orchestrator can start subagents only with graph(). Call it in a workflow script."
_FINAL_ANSWER_ADVICE = "Answer with the results so far, and state what is incomplete."


class Config(strategy.Config):
    max_rounds: PositiveInt = Field(3, description="The maximum number of graphs per turn.")
    max_parallel_nodes: PositiveInt = Field(5, description="The maximum number of nodes that run concurrently.")
    max_total_nodes: PositiveInt = Field(20, description="The maximum number of nodes per turn, across all graphs.")


@dataclass
class _OrchestratorTurnState:
    """The usage that counts against `max_rounds` and `max_total_nodes`. A round is one call of `graph()`."""

    round_count: int = 0
    node_count: int = 0
    is_plan_mode: bool = False  # Whether the counted rounds ran in plan mode.
    round_lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class OrchestratorStrategy(strategy.BaseStrategy[Config]):
    """Adds `graph()` to workflow scripts, and blocks the other ways to start a subagent."""

    name = "orchestrator"
    required_tool = "workflow"

    def __init__(self, ctx: Context, config: Config) -> None:
        super().__init__(ctx, config)
        self._turn_states = TurnState[_OrchestratorTurnState]()
        workflow_service = ctx.service("dsh:workflows", WorkflowService)
        ctx.register_in_order(workflow_service.extensions, self._create_script_functions)

    def get_instructions(self, options: Config) -> str:
        return (
            "You are an orchestrator. Split each non-trivial task into a graph of subtasks for subagents, and run "
            "it by calling workflow with a script of this form:\n"
            'await graph([{"id": "a", "task": "..."}, {"id": "b", "task": "...", "needs": ["a"]}])\n'
            'A node starts once the nodes listed in "needs" are done. It sees only its "task" and their answers, '
            'which you can insert with {{a.output}}. Nodes share the files, unless one has "worktree": True, and one '
            'may name a "persona". Then judge the results: answer if the task is done, or else run a new graph for '
            f"the gaps, which may need earlier nodes. You have {format_count(options.max_rounds, 'graph')} and "
            f"{format_count(options.max_total_nodes, 'node')} per turn."
        )

    async def before_turn(self, agent: Agent) -> None:
        await super().before_turn(agent)
        if agent in self.active_options:
            self._turn_states[agent] = _OrchestratorTurnState()
            if description := _describe_unfinished_graph(agent):
                agent.note(description, key="graph")

    async def before_call(self, agent: Agent, call: Call) -> None:
        if agent not in self.active_options:
            return
        if CallInfo(agent, call).kind == "subagent":
            raise ToolError(_USE_GRAPH_MESSAGE)

    async def after_turn(self, agent: Agent) -> None:
        """Delete the stored nodes once the turn has an answer and no node is pending."""
        if agent not in self._turn_states or not strategy.has_answered(agent):
            return
        graph = TaskGraph(agent.session)
        if not graph.pending_tasks:
            graph.remove_nodes(graph.nodes)

    async def carry_over(self, agent: Agent) -> str:
        """Return the state of an unfinished graph, so that the model still sees it after a compaction."""
        if get_strategy_name(agent.session.setup) != self.name:
            return ""
        return _describe_unfinished_graph(agent)

    def _create_script_functions(self, scheduler: WorkflowScheduler) -> ScriptFunctions:
        options = self.active_options.get(scheduler.parent)
        if not options:
            return {}
        scheduler.help_text = f"{self.get_instructions(options)} graph() returns each node's answer or None, by id."
        return {"graph": functools.partial(self._run_round, scheduler), "agent": _reject_agent_call}

    async def _run_round(self, scheduler: WorkflowScheduler, nodes: Any) -> dict[str, str | None]:
        """Implement `graph(nodes)`. Return the answers by node id, with None for a node that failed or was skipped."""
        parent = scheduler.parent
        options = self.active_options[parent]
        state = self._turn_states[parent]
        async with state.round_lock:
            _reset_counts_on_mode_change(parent, state)
            _enforce_round_limit(options, state)
            graph = TaskGraph(parent.session)
            tasks = graph.select_tasks_to_run(nodes)
            _enforce_node_limit(options, state, len(tasks))
            personas = _load_personas(parent, tasks)
            if any(task.worktree for task in tasks):
                scheduler.check_worktree_support()
            state.round_count += 1
            state.node_count += len(tasks)
            _announce_round(parent, graph, state.round_count, tasks)

            # The model has not seen the results of an interrupted round, so the report includes those nodes too.
            unreported_ids = list(graph.nodes) if graph.pending_tasks else []
            if dropped_ids := graph.begin_round(tasks):
                scheduler.reports.append(
                    f"Removed the unfinished nodes that this graph does not include: {', '.join(dropped_ids)}."
                )
            semaphore = asyncio.Semaphore(options.max_parallel_nodes)
            await _RoundRunner(scheduler, graph, personas, semaphore).run_tasks(tasks)
            reported_ids = dict.fromkeys([*unreported_ids, *(task.id for task in tasks)])
            reported_nodes = [graph.nodes[node_id] for node_id in reported_ids if node_id in graph.nodes]
            scheduler.reports += [*_format_results(parent, reported_nodes), _format_next_step(options, state)]
        answers = {node.task.id: node.text if node.state == "done" else None for node in reported_nodes}
        scheduler.reported_value = answers
        return answers


@dataclass
class _RoundRunner:
    """Runs the tasks of one round as subagents, and saves each result in `graph`."""

    scheduler: WorkflowScheduler
    graph: TaskGraph
    personas: dict[str, Persona]
    semaphore: asyncio.Semaphore  # Enforces `max_parallel_nodes`.

    async def run_tasks(self, tasks: list[GraphTask]) -> None:
        """Run `tasks`, which are in topological order. The first exception cancels the other tasks."""
        if not tasks:
            return
        runs_by_id: dict[str, asyncio.Task[None]] = {}
        async with cancel_tasks_on_exit() as supervised_runs:
            for task in tasks:
                dependency_runs = [runs_by_id[node_id] for node_id in task.dependency_ids if node_id in runs_by_id]
                runs_by_id[task.id] = asyncio.create_task(self._run_node(task, dependency_runs))
            supervised_runs.update(runs_by_id.values())
            finished_runs, _ = await asyncio.wait(supervised_runs, return_when=asyncio.FIRST_EXCEPTION)
            for finished_run in finished_runs:
                finished_run.result()

    async def _run_node(self, task: GraphTask, dependency_runs: list[asyncio.Task[None]]) -> None:
        for dependency_run in dependency_runs:
            await asyncio.shield(dependency_run)
        unmet_ids = [node_id for node_id in task.dependency_ids if self.graph.nodes[node_id].state != "done"]
        if unmet_ids:
            reason = f"These dependencies have no result: {', '.join(unmet_ids)}."
            self.graph.save_node(GraphNode(task=task, state="skipped", text=reason))
            return
        persona = self.personas.get(task.persona, Persona())

        def save_answer(result: SubagentResult) -> None:
            text = result.value["answer"] if task.worktree else result.value
            if result.branch:
                text += f"\nIts changes are on a git branch. To apply them, run {APPLY_CHANGES_HINT}. {result.branch}"
            self.graph.save_node(GraphNode(task=task, state="done", text=text))

        async with self.semaphore:
            subagent_task = SubagentTask(self._build_prompt(task), task.id, persona, use_worktree=task.worktree)
            result = await self.scheduler.run_subagent(subagent_task, save_answer)
        if result.problem:
            self.graph.save_node(GraphNode(task=task, state="failed", text=result.problem))

    def _build_prompt(self, task: GraphTask) -> str:
        """Substitute each dependency's answer for its placeholder, or append the answer if it has no placeholder."""
        session = self.scheduler.parent.session
        answers_by_id = {
            node_id: spill.truncate_and_spill(session, self.graph.nodes[node_id].text, MAX_INPUT_CHARS)
            for node_id in task.dependency_ids
        }
        placeholder_ids = OUTPUT_PLACEHOLDER_PATTERN.findall(task.task)
        paragraphs = [OUTPUT_PLACEHOLDER_PATTERN.sub(lambda match: answers_by_id[match[1]], task.task)]
        for node_id, answer in answers_by_id.items():
            if node_id not in placeholder_ids:
                paragraphs.append(f"<result of={node_id!r}>\n{answer}\n</result>")
        return "\n\n".join(paragraphs)


async def _reject_agent_call(*_args: object, **_kwargs: object) -> NoReturn:
    """Replace the script function `agent()`."""
    raise ToolError(_USE_GRAPH_MESSAGE)


def _reset_counts_on_mode_change(agent: Agent, state: _OrchestratorTurnState) -> None:
    """Give planning and executing the plan separate limits, even though both happen in one turn."""
    is_plan_mode = is_plan_mode_enabled(agent)
    if state.is_plan_mode != is_plan_mode:
        state.is_plan_mode = is_plan_mode
        state.round_count = 0
        state.node_count = 0


def _enforce_round_limit(options: Config, state: _OrchestratorTurnState) -> None:
    if state.round_count >= options.max_rounds:
        raise ToolError(
            f"Reached the limit of {format_count(options.max_rounds, 'graph')} per turn. {_FINAL_ANSWER_ADVICE}"
        )


def _enforce_node_limit(options: Config, state: _OrchestratorTurnState, requested_count: int) -> None:
    remaining_count = options.max_total_nodes - state.node_count
    if requested_count > remaining_count:
        advice = "Merge some nodes." if remaining_count else _FINAL_ANSWER_ADVICE
        raise ToolError(
            f"The graph has {format_count(requested_count, 'node')}, but only {remaining_count} more can run. {advice}"
        )


def _load_personas(agent: Agent, tasks: list[GraphTask]) -> dict[str, Persona]:
    return {
        task.persona: load_named_persona(task.persona, agent.root.cwd, agent.registry) for task in tasks if task.persona
    }


def _announce_round(agent: Agent, graph: TaskGraph, round_number: int, tasks: list[GraphTask]) -> None:
    """Report `tasks` to the plan observers and to the user. Call this before the tasks are added to `graph`."""
    observer_name = "on_plan_revised" if graph.nodes else "on_plan_created"
    agent.notify_observers(observer_name, [task.task for task in tasks])
    lines = [f"Round {round_number}:"]
    for task in tasks:
        heading = task.id
        if task.dependency_ids:
            heading += f" (after {', '.join(task.dependency_ids)})"
        lines.append(f"{heading}: {truncate_line(task.task, 100)}")
    agent.emit(Notice("\n".join(lines)))


def _format_results(agent: Agent, nodes: list[GraphNode]) -> list[str]:
    max_node_chars = max(MAX_REPORT_CHARS // max(len(nodes), 1), 500)
    return [
        f"[{node.task.id}: {node.state}]\n{spill.truncate_and_spill(agent.session, node.text, max_node_chars)}"
        for node in nodes
    ]


def _format_next_step(options: Config, state: _OrchestratorTurnState) -> str:
    """Return the instruction that ends a round's report."""
    remaining_rounds = options.max_rounds - state.round_count
    remaining_nodes = options.max_total_nodes - state.node_count
    if not remaining_rounds or not remaining_nodes:
        return f"No more graphs can run. {_FINAL_ANSWER_ADVICE}"
    limits = f"{format_count(remaining_rounds, 'graph')} and {format_count(remaining_nodes, 'node')} left"
    return f"Review these results. Answer if the task is complete, or else run a graph for the rest ({limits})."


def _describe_unfinished_graph(agent: Agent) -> str:
    """Return a note that tells the model how to resume an interrupted round, or "" if there is none."""
    graph = TaskGraph(agent.session)
    if not graph.pending_tasks:
        return ""
    node_states = ", ".join(f"{node_id} {node.state}" for node_id, node in graph.nodes.items())
    return f"A graph is unfinished: {node_states}. If it is still needed, resume it with `await graph([])`."


def apply(ctx: Context, config: Config) -> None:
    """Plugin entry point: construct the strategy, which registers itself."""
    OrchestratorStrategy(ctx, config)
