"""A LangGraph tool loop that streams its messages."""

import loopback
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def solve(problem, endpoint):
    model = ChatOpenAI(model=endpoint.model, base_url=endpoint.base_url, api_key=endpoint.api_key).bind_tools([add])

    async def reply(state):
        return {"messages": await model.ainvoke(state["messages"])}

    graph = StateGraph(MessagesState).add_node(reply).add_node("tools", ToolNode([add]))
    graph.add_edge(START, "reply").add_conditional_edges("reply", tools_condition).add_edge("tools", "reply")
    chunks = [chunk async for chunk, _ in graph.compile().astream({"messages": problem.prompt}, stream_mode="messages")]
    assert chunks[-1].type == "AIMessageChunk"
    return loopback.graded("".join(chunk.text for chunk in chunks if chunk.id == chunks[-1].id), len(chunks))
