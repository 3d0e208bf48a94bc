"""Runs the symmetric kernels with each member on a stream of one GPU, and prints what it saw.

Unlike processes, which take turns on a GPU, these members truly race. The GPU must give each stream
a queue of its own, so set CUDA_DEVICE_MAX_CONNECTIONS=32.

Usage: symmetric_streams.py MEMBERS DTYPE
"""

import json
import sys
from functools import partial

import torch

from sonic.distributed.symmetric import buffers
from sonic.distributed.symmetric.buffers import PeerBuffers, Place, Shot
from sonic.distributed.symmetric.geometry import BUFFER_BYTES, MOST_PROGRAMS
from sonic.planner.ir.steps import Span

SHAPES = [(1, 8), (3, 2731), (16, 8192), (130, 8200)]
REPLAYS = 20


def group_of(members, dtype):
    # The programs of all the members must fit on the one GPU together.
    buffers.MOST_PROGRAMS = min(MOST_PROGRAMS, 127 // members)
    memory = [torch.zeros(BUFFER_BYTES, dtype=torch.uint8, device="cuda") for _ in range(members)]
    group = [PeerBuffers(memory, rank, 0, 5.0) for rank in range(members)]
    group[0].load(dtype)
    for other in group:
        other._kernels = group[0]._kernels
    return group


def captured(group, work):
    """Returns a function that replays every member's `work(member)` at once, and their results."""
    streams = [torch.cuda.Stream() for _ in group]
    graphs = [torch.cuda.CUDAGraph() for _ in group]
    results = []
    for member, stream, graph in zip(group, streams, graphs, strict=True):
        with torch.cuda.graph(graph, stream=stream):
            results.append(work(member))

    def replay():
        torch.cuda.synchronize()
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()

    return replay, results


def wrong_results(group, dtype):
    """Counts results that differ from a sum in order of rank, or from the gathered matrix."""
    members = len(group)
    shots = (Shot.ONE_SHOT, Shot.PUSH, Shot.TWO_SHOT)
    cases = [(shot, shape, copies) for shape in SHAPES for copies in (0, 1) for shot in shots]
    data = [torch.empty(members, *shape, device="cuda") for _, shape, _ in cases]

    def work(member):
        found = []
        for number, ((shot, shape, copies), given) in enumerate(zip(cases, data, strict=True)):
            if number % members == member.rank:
                torch.cuda._sleep(20_000)
            if shot is Shot.PUSH:
                span = Span(0, shape[1]).piece(member.rank, members)
                block = given[0, :, span.slice].to(dtype)
                found.append(member.all_gather(block, Place(0, span.start, *shape)))
            else:
                own = given[member.rank]
                terms = own if copies else member.terms(*shape).copy_(own)
                found.append(member.all_reduce(shot, terms, dtype))
        return found

    replay, results = captured(group, work)
    wrong = 0
    for _ in range(REPLAYS):
        for given in data:
            given.normal_()
        replay()
        for number, ((shot, *_), given) in enumerate(zip(cases, data, strict=True)):
            right = (given[0] if shot is Shot.PUSH else sum(given[1:], given[0])).to(dtype)
            wrong += sum((own[number] != right).any() for own in results)
    return {"results": REPLAYS * len(cases) * members, "wrong": int(wrong)}


def overtaken(dtype):
    """Lists the ways of calling in which a call overwrites the inbox before another has read it."""
    [alone] = group_of(1, dtype)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]

    def call(value):
        # A graph must hold the others off until its last use, and not only its first.
        alone.all_reduce(Shot.ONE_SHOT, alone.terms(4, 8).fill_(7), dtype)
        terms = alone.terms(4, 8).fill_(value)
        torch.cuda._sleep(0 if value else 50_000_000)
        return alone.all_reduce(Shot.ONE_SHOT, terms, dtype)

    def as_graph(work):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = work()
        return lambda: graph.replay() or result

    def in_turn(calls):
        found = []
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        for one, stream in zip(calls, streams, strict=True):
            with torch.cuda.stream(stream):
                found.append(one())
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)
        return torch.stack(found)

    def is_right(run):
        for _ in range(2):  # The first turn allocates, which may wait for the GPU.
            found = run().mean((1, 2)).tolist()
        return found == [0, 1]

    eager = [partial(call, 0), partial(call, 1)]
    rights = {"eager, eager": is_right(partial(in_turn, eager))}
    graphs = list(map(as_graph, eager))
    rights |= {
        "graph, eager": is_right(partial(in_turn, [graphs[0], eager[1]])),
        "eager, graph": is_right(partial(in_turn, [eager[0], graphs[1]])),
        "graph, graph": is_right(partial(in_turn, graphs)),
        "two streams of a graph": is_right(as_graph(partial(in_turn, eager))),
    }
    return [name for name, is_so in rights.items() if not is_so]


if __name__ == "__main__":
    dtype = getattr(torch, sys.argv[2])
    found = wrong_results(group_of(int(sys.argv[1]), dtype), dtype)
    print(json.dumps(found | {"overtaken": overtaken(dtype)}))
