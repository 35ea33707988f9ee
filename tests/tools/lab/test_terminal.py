import pytest

from retrylab.tools import lab


@pytest.fixture
def run_shell(run_with_tools):
    def run_shell(*lines, plan="", files=None):
        async def run_shell_scenario(world, harness, client):
            session = (await harness.call("open_terminal_session", {"files": files})).value
            calls = [{"session": session, "command": line} for line in lines]
            results = [await harness.call("run_command", call) for call in calls]
            return [
                result.error or (result.value["exit_code"], result.value["output"])
                for result in results
            ]

        return run_with_tools([lab.run_command], run_shell_scenario, plan)

    return run_shell


@pytest.mark.parametrize(
    ("lines", "exit_code", "output"),
    [
        (["cd build", "pwd"], 0, "/home/ada/build\n"),
        (["cd ../../../..", "pwd && ls"], 0, "/\nhome\n"),
        (["export A='x y'", "echo \"$A\" '$A' ${A}z $B"], 0, "x y $A x yz \n"),
        (["echo a>f && echo 'b > c' >> f", "cat f"], 0, "a\nb > c\n"),
        (["mkdir -p a/b && mv receipts/*.txt a/b", "ls a/b receipts"], 0, "hotel.txt\ntaxi.txt\n"),
        (["rm -r build", "ls"], 0, "receipts\n"),
        (["rm nothing build/a.o", "ls build"], 0, "b.o\nc.o\n"),
        (["rm -rf $UNSET", "ls"], 0, "build\nreceipts\n"),
        (["rm build && touch x"], 1, "build: Is a directory\n"),
        (["mkdir build"], 1, "build: File exists\n"),
        (["cat /etc/passwd"], 1, "/etc/passwd: No such file or directory\n"),
        (["touch a/b"], 1, "a/b: No such file or directory\n"),
        (["python"], 127, "python: command not found\n"),
        (["ls | wc"], 2, "this model shell cannot read '| wc'\n"),
        (["ls -l"], 2, "-l: this model shell has no such option\n"),
        ([""], 2, "syntax error\n"),
        (["echo a >"], 2, "syntax error\n"),
    ],
)
def test_run_command_returns_expected_exit_code_and_output(run_shell, lines, exit_code, output):
    assert run_shell(*lines)[-1] == (exit_code, output)


@pytest.mark.parametrize(("effect_number", "expected_listing"), [(1, "b.o\nc.o\n"), (2, "c.o\n")])
def test_run_command_can_time_out_between_files(run_shell, effect_number, expected_listing):
    assert run_shell(
        "rm build/*", "ls build", plan=f"stall at tools effect rm #{effect_number}"
    ) == [
        (124, "killed after 5 s\n"),
        (0, expected_listing),
    ]


def test_crash_loses_session(run_shell):
    assert (
        run_shell("rm build/*", "pwd", plan="crash at tools effect rm #2") == ["session-lost"] * 2
    )


def test_sessions_are_isolated_from_each_other_and_real_files(run_shell, tmp_path):
    real_file = tmp_path / "real.txt"
    real_file.write_text("mine")
    assert run_shell(f"rm {real_file}", "ls /", files={str(real_file): "model"})[0] == (0, "")
    assert real_file.read_text() == "mine"
    run_shell("rm -r build")
    assert run_shell("ls build") == [(0, "a.o\nb.o\nc.o\n")]
