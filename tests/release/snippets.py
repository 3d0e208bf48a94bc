"""Runs the fenced blocks of a page from top to bottom, in this process and the current folder.

| Language | What happens |
|---|---|
| `python` | It runs, with `sonic`, `torch` and the names that the page has defined so far |
| `sh` | Each line is a `sonic` command, which must succeed. `> FILE` keeps its output |
| `console` | The same for its first line, `$ sonic ...`, which must print the rest |
| `yaml` | It is saved, under the name in a first `# NAME.yaml` line, and loaded as a machine |
| `text` | Nothing: it is not code |

A comment that says what a snippet `NEEDS` excuses its line of `sh`, or its block of Python. Such a
command's flags are still checked, and such Python is compiled.
"""

import re
import shlex
from itertools import takewhile
from pathlib import Path

import torch

import sonic
from tests.release.commands import command_tree, printed_by
from tests.release.manual import tokens

NEEDS = ("a GPU", "a cluster", "the network", "public data", "root")


def blocks(page):
    return [token for token in tokens(page) if token.type in ("fence", "code_block")]


def needs(text):
    return set(re.findall(rf"#.*?\b[Nn]eeds ({'|'.join(NEEDS)})\b", text))


def run_page(page, *, granted=()):
    """Python that needs only what is `granted` runs too."""
    names = {"sonic": sonic, "torch": torch}
    runners = {
        "python": lambda block: _python(block, page, names, set(granted)),
        "sh": lambda block: _shell(block.content),
        "console": lambda block: _console(block.content),
        "yaml": lambda block: _machine(block.content),
        "text": lambda block: None,
    }
    unknown = [f"{page}:{block.map[0] + 1}" for block in blocks(page) if block.info not in runners]
    assert not unknown, f"Give each of these blocks one of the languages {list(runners)}: {unknown}"
    for block in blocks(page):
        try:
            runners[block.info](block)
        except Exception as error:
            error.add_note(f"In the block at {page}:{block.map[0] + 1}")
            raise


def check_command(words):
    """Checks that a command and its flags exist, without running it."""
    tree, name = command_tree(), "sonic"
    for word in takewhile(lambda word: not word.startswith("-"), words[1:]):
        if not hasattr(tree[name], "commands"):
            break
        name = f"{name} {word}"
        assert name in tree, f"There is no `{name}`."
    flags = {"--help", *(f for p in tree[name].params for f in p.opts + p.secondary_opts)}
    unknown = {word.partition("=")[0] for word in words if word.startswith("-")} - flags
    assert not unknown, f"`{name}` has no {', '.join(unknown)}."


def _python(block, page, names, granted):
    # The blank lines make a traceback give the page's own line numbers.
    code = compile("\n" * (block.map[0] + 1) + block.content, page, "exec")
    if needs(block.content) <= granted:
        exec(code, names)


def _shell(text):
    for line in text.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words and not needs(line):
            _command(words)
        elif "sonic" in words:
            check_command(words[words.index("sonic") :])


def _console(text):
    line, _, shown = text.partition("\n")
    printed = _command(shlex.split(line.removeprefix("$ ")))
    assert printed == shown, f"`{line}` now prints:\n{printed}"


def _command(words):
    assert words[0] == "sonic", f"`{shlex.join(words)}` needs a comment: # needs one of {NEEDS}"
    if words[-2:-1] != [">"]:
        return printed_by(*words[1:])
    Path(words[-1]).write_text(printed_by(*words[1:-2]), encoding="utf-8")
    return ""


def _machine(text):
    named = re.match(r"# (\S+\.yaml)\n", text)
    path = Path(named[1] if named else "machine.yaml")
    path.write_text(text, encoding="utf-8")
    sonic.Machine.load(path)
