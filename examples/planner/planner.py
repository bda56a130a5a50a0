"""Finds a conflict between three plans, each in its own branch of a session tree.

Two of the plans need the same designer, so only those two branches receive an insight. Set DEEPSEEK_API_KEY, as for
`dsh run`, and then run:

    python examples/planner/planner.py
"""

import asyncio

from dsh_cli.api import Dsh

PLANS_BY_LABEL = {
    "Mobile app": "We ship the app on 30 September. Our only designer works on it full time in August and September.",
    "Trade fair": "We exhibit at a fair on 10 September. The designer spends all of August on the stand.",
    "Audit": "The yearly audit is in November, and takes two weeks of the accountant's time.",
}


async def main():
    async with Dsh() as dsh:
        tree = dsh.tree
        root = await tree.create("Autumn", persona="planner")
        # The branches run their first turns concurrently. The planner persona then consolidates each branch into a
        # session memory, and integrates the session memories. `settle` waits for that background work.
        forks = [tree.fork(root.id, label, prompt=plan) for label, plan in PLANS_BY_LABEL.items()]
        branches = await asyncio.gather(*forks)
        await tree.settle()

        root_metadata = await tree.metadata(root.id)
        print("Synthesis:", root_metadata.synthesis)
        for branch in branches:
            metadata = await tree.metadata(branch.id)
            if metadata.insight:
                print(f"Insight for {branch.label}: {metadata.insight}")
                result = await tree.turn(branch.id, "Is the plan still feasible?")
                print(f"{branch.label} answers: {result.text}")


asyncio.run(main())
