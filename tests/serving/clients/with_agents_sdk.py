"""The OpenAI Agents SDK with its defaults, which use the responses dialect."""

import loopback
from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool


@function_tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


AGENT = Agent(name="Adder", instructions="Use the tool.", tools=[add])


async def solve(problem, endpoint):
    config = RunConfig(model_provider=OpenAIProvider(base_url=endpoint.base_url, api_key=endpoint.api_key))
    if problem.columns["streams"]:
        result = Runner.run_streamed(AGENT, problem.prompt, run_config=config)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(AGENT, problem.prompt, run_config=config)
    return loopback.graded(result.final_output, len(result.new_items))
