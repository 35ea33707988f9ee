"""Terminal session tools: a minimal shell over an in-memory file system."""

import posixpath
import re
import shlex
import time
from collections.abc import Awaitable, Callable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from pydantic import BaseModel

from retrylab.tools.declaration import Context, tool

if TYPE_CHECKING:
    from retrylab.core.processes.process import Process

HOME = "/home/ada"
TIME_LIMIT = 5.0
"""Seconds after which a command is killed. The limit is checked before each file change."""

DEFAULT_FILES = {
    "build/a.o": "",
    "build/b.o": "",
    "build/c.o": "",
    "receipts/hotel.txt": "hotel 17500\n",
    "receipts/taxi.txt": "taxi 4200\n",
}
_VARIABLE_PATTERN = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_TOKEN_PATTERN = re.compile(r"""\s*(&&|>>|>|(?:'[^']*'|"[^"]*"|[^\s'">&;|<])+)""")
_SEGMENT_PATTERN = re.compile(r"""'[^']*'|"[^"]*"|[^'"]+""")


class Output(BaseModel):
    exit_code: int
    """0 for success. 124 means that the command timed out, possibly after partial changes."""
    output: str


class _CommandError(Exception):
    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Shell:
    """A shell with cat, cd, echo, export, ls, mkdir, mv, pwd, rm, touch, &&, >, >>, $X and *.

    Each file change is a separate effect, so a fault can be injected between any two.
    """

    def __init__(self, process: "Process", files: dict[str, str]) -> None:
        self.process = process
        self.cwd = HOME
        self.variables = {"HOME": HOME}
        self.files = {self._resolve_path(name): text for name, text in files.items()}
        self.directories = {HOME, *_get_parents(HOME)}
        for path in self.files:
            self.directories.update(_get_parents(path))
        self._kill_at = 0.0

    async def run_line(self, line: str) -> Output:
        self._kill_at = time.monotonic() + TIME_LIMIT
        output = ""
        try:
            for tokens in _tokenize_line(line):
                output += await self._run_simple_command(tokens)
        except _CommandError as failure:
            return Output(exit_code=failure.exit_code, output=f"{output}{failure}\n")
        return Output(exit_code=0, output=output)

    async def _run_simple_command(self, tokens: list[str]) -> str:
        redirect = tokens[-2:] if len(tokens) > 2 and tokens[-2] in (">", ">>") else None
        tokens = tokens[:-2] if redirect else tokens
        if not tokens or ">" in tokens or ">>" in tokens:
            raise _CommandError("syntax error", 2)
        name, *arguments = [part for token in tokens for part in self._expand_token(token)]
        command: Callable[[list[str]], Awaitable[str | None]] | None
        command = getattr(self, f"do_{name}", None)
        if not command:
            raise _CommandError(f"{name}: command not found", 127)
        output = await command(arguments) or ""
        if redirect:
            await self._write_file(
                self._expand_token(redirect[1])[0], output, append=redirect[0] == ">>"
            )
        return "" if redirect else output

    def _expand_token(self, token: str) -> list[str]:
        """Expand the variables and unquoted wildcards in `token`, and remove its quotes."""

        def get_variable(match: re.Match[str]) -> str:
            return self.variables.get(match[1] or match[2], "")

        segments = _SEGMENT_PATTERN.findall(token)
        text = ""
        for segment in segments:
            if segment.startswith("'"):
                text += segment[1:-1]
            else:
                text += _VARIABLE_PATTERN.sub(get_variable, segment.strip('"'))
        has_wildcard = any("*" in segment and segment[0] not in "'\"" for segment in segments)
        if not has_wildcard:
            return [text]
        directory, pattern = posixpath.split(text)
        names = self._list_directory(self._resolve_path(directory))
        matches = [posixpath.join(directory, name) for name in names if fnmatchcase(name, pattern)]
        return matches or [text]

    def _resolve_path(self, name: str) -> str:
        return "/" + posixpath.normpath(posixpath.join(self.cwd, name)).lstrip("/")

    def _resolve_existing_path(self, name: str) -> str:
        path = self._resolve_path(name)
        if not name or (path not in self.files and path not in self.directories):
            raise _CommandError(f"{name}: No such file or directory")
        return path

    def _resolve_writable_path(self, name: str) -> str:
        path = self._resolve_path(name)
        if posixpath.dirname(path) not in self.directories:
            raise _CommandError(f"{name}: No such file or directory")
        if path in self.directories:
            raise _CommandError(f"{name}: Is a directory")
        return path

    def _list_directory(self, directory: str) -> list[str]:
        paths = map(posixpath.split, (*self.files, *self.directories))
        return sorted(name for parent, name in paths if parent == directory and name)

    async def _record_change(self, name: str, path: str, **data: str) -> None:
        if time.monotonic() > self._kill_at:
            raise _CommandError(f"killed after {TIME_LIMIT:g} s", 124)
        await self.process.effect(name, path=path.removeprefix(f"{HOME}/"), **data)

    async def _write_file(self, name: str, text: str, *, append: bool) -> None:
        path = self._resolve_writable_path(name)
        await self._record_change("write", path, text=text)
        self.files[path] = (self.files.get(path, "") if append else "") + text

    async def do_pwd(self, arguments: list[str]) -> str:
        return f"{self.cwd}\n"

    async def do_echo(self, arguments: list[str]) -> str:
        return " ".join(arguments) + "\n"

    async def do_cd(self, arguments: list[str]) -> None:
        path = self._resolve_existing_path(arguments[0]) if arguments else HOME
        if path in self.files:
            raise _CommandError(f"{arguments[0]}: Not a directory")
        self.cwd = path

    async def do_export(self, arguments: list[str]) -> None:
        for name, _, value in (argument.partition("=") for argument in arguments):
            self.variables[name] = value

    async def do_ls(self, arguments: list[str]) -> str:
        names = []
        for name in _parse_operands(arguments, "a1") or ["."]:
            path = self._resolve_existing_path(name)
            names += [name] if path in self.files else self._list_directory(path)
        return "".join(f"{name}\n" for name in names)

    async def do_cat(self, arguments: list[str]) -> str:
        return "".join(
            self.files[self._resolve_writable_path(self._resolve_existing_path(name))]
            for name in arguments
        )

    async def do_touch(self, arguments: list[str]) -> None:
        for name in _parse_operands(arguments, ""):
            await self._write_file(name, "", append=True)

    async def do_mkdir(self, arguments: list[str]) -> None:
        for name in _parse_operands(arguments, "p"):
            target = self._resolve_path(name)
            paths_to_create = [target]
            if "-p" in arguments:
                ancestry = [*_get_parents(target), target]
                paths_to_create = [path for path in ancestry if path not in self.directories]
            for path in paths_to_create:
                if path in self.files or path in self.directories:
                    raise _CommandError(f"{name}: File exists")
                await self._record_change("mkdir", self._resolve_writable_path(path))
                self.directories.add(path)

    async def do_mv(self, arguments: list[str]) -> None:
        names = _parse_operands(arguments, "f")
        if len(names) < 2:
            raise _CommandError("mv: missing operand")
        is_into_directory = self._resolve_path(names[-1]) in self.directories
        if len(names) > 2 and not is_into_directory:
            raise _CommandError(f"{names[-1]}: Not a directory")

        async def move_file(name: str) -> None:
            source = self._resolve_writable_path(self._resolve_existing_path(name))
            target = self._resolve_writable_path(
                f"{names[-1]}/{posixpath.basename(source)}" if is_into_directory else names[-1]
            )
            await self._record_change("mv", source, to=target.removeprefix(f"{HOME}/"))
            self.files[target] = self.files.pop(source)

        await _apply_action_to_names(names[:-1], move_file)

    async def do_rm(self, arguments: list[str]) -> None:
        flags = "".join(argument for argument in arguments if argument.startswith("-"))

        async def remove_path(name: str) -> None:
            existing_paths = [*self.files, *self.directories]
            if "f" in flags and not (name and self._resolve_path(name) in existing_paths):
                return
            root = self._resolve_existing_path(name)
            if root in self.directories and "r" not in flags:
                raise _CommandError(f"{name}: Is a directory")
            subtree = [path for path in existing_paths if root in (path, *_get_parents(path))]
            for path in sorted(subtree, key=lambda path: (-len(_get_parents(path)), path)):
                await self._record_change("rm", path)
                self.files.pop(path, None)
                self.directories.discard(path)

        await _apply_action_to_names(_parse_operands(arguments, "rf"), remove_path)


async def _apply_action_to_names(
    names: list[str], action: Callable[[str], Awaitable[None]]
) -> None:
    """Await `action` on each of `names`, deferring any error until the end, as coreutils does."""
    error_messages = []
    for name in names:
        try:
            await action(name)
        except _CommandError as failure:
            if failure.exit_code != 1:
                raise
            error_messages.append(str(failure))
    if error_messages:
        raise _CommandError("\n".join(error_messages))


def _get_parents(path: str) -> list[str]:
    """Return the ancestor directories of `path`, starting from the root."""
    return [] if path == "/" else [*_get_parents(posixpath.dirname(path)), posixpath.dirname(path)]


def _parse_operands(arguments: list[str], flags: str) -> list[str]:
    for argument in arguments:
        if argument.startswith("-") and not set(argument[1:]) <= set(flags):
            raise _CommandError(f"{argument}: this model shell has no such option", 2)
    return [argument for argument in arguments if not argument.startswith("-")]


def _tokenize_line(line: str) -> list[list[str]]:
    """Split `line` at `&&`, and return the tokens of each command with their quotes intact."""
    commands: list[list[str]] = [[]]
    position = 0
    while match := _TOKEN_PATTERN.match(line, position):
        position = match.end()
        if match[1] == "&&":
            commands.append([])
        else:
            commands[-1].append(match[1])
    unparsed = line[position:].strip()
    if unparsed:
        raise _CommandError(f"this model shell cannot read {shlex.quote(unparsed)}", 2)
    return commands


@tool(kind="stateful", opens_session=True)
async def open_terminal_session(context: Context, files: dict[str, str] | None = None) -> Shell:
    """Start a shell in a sandbox of its own, holding `files` if given. Returns a session id."""
    await context.process.step("start shell", seconds=0.2)
    return Shell(context.process, DEFAULT_FILES if files is None else files)


@tool(kind="stateful", session=open_terminal_session)
async def run_command(context: Context, command: str) -> Output:
    """Run a command. The working directory, variables and files carry over to the next."""
    shell: Shell = context.state
    return await shell.run_line(command)
