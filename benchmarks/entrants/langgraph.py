"""LangGraph, writing a SQLite checkpoint before each step. It runs in the client, with no worker and no server."""

import uuid

import aiosqlite
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from benchmarks.script import INSTRUCTIONS, lookup


async def connect(address, mode):
    checkpointer = AsyncSqliteSaver(await aiosqlite.connect("langgraph.db"))
    graph = create_agent(ChatOpenAI(model="scripted"), [lookup], system_prompt=INSTRUCTIONS, checkpointer=checkpointer)

    async def run(prompt):
        thread = {"configurable": {"thread_id": str(uuid.uuid4())}, "recursion_limit": 10**6}
        final = await graph.ainvoke({"messages": [{"role": "user", "content": prompt}]}, thread, durability="sync")
        return final["messages"][-1].content

    return run
