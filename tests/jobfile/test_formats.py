from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchfleet.jobfile import load_job
from benchfleet_proto.errors import InputError
from benchfleet_proto.matrix import cells
from benchfleet_proto.spec import Check, JobSpec, MetricPattern, Resources, Step, param_text

SAMPLES = Path(__file__).parent / "samples"
FILES = ["sweep.toml", "sweep.yaml", "sweep.json"]


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_spec(name):
    spec = load_job(SAMPLES / name)
    assert spec == JobSpec(
        name="nightly",
        steps=[
            Step(name="old", command='./old --fa "$fa"\necho done\n', when={"backend": ["rocm"]}),
            Step(name="new", command=["./new", "--python", "${python}", "${backend_args}"]),
        ],
        wrapper=["podman", "exec", "${backend_box}"],
        timeout=5400,
        queue_timeout=600,
        cooldown=5,
        repeat=2,
        path=["~/bench/bin"],
        env={"PYTHON": "3.10", "CACHE": "~/cache", "NOTE": "café"},
        secrets=["HF_TOKEN"],
        files=["bench.py", "prompts/"],
        artifacts=["out/*.json"],
        matrix=spec.matrix,
        resources=Resources(
            gpus=2, prefer_gpus=4, vram=40 << 30, on=("gpu-*",), link="nvlink", same_node=("backend",), exclusive=True
        ),
        checks=[Check(metric="sum", step="new", against="old", rel=1e-6)],
        metrics={"sum": MetricPattern(pattern=r"sum = ([\d.]+)", better="higher")},
    )
    assert [tuple(cell.values()) for cell in cells(spec.matrix)] == [
        (3.9, 0, "rocm", "amd", []),
        (3.9, 1, "rocm", "amd", []),
        (3.9, 1, "vulkan", "vk", ["-ub", 512]),
        ("3.10", 0, "rocm", "amd-new", []),
        ("3.10", 1, "rocm", "amd-new", []),
        ("3.10", 1, "vulkan", "vk", ["-ub", 512]),
    ]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-8", "\r"), ("utf-16", "\r\n")]
)
def test_files_as_editors_save_them(load, name, encoding, newline):
    saved = (SAMPLES / name).read_text("utf-8").replace("\n", newline).encode(encoding)
    assert load(saved, name.upper() + ".txt") == load_job(SAMPLES / name)


def test_yaml_guesses_nothing(load):
    words = "on off no True 3.10 007 0x1F 0o17 1_000 1:30 12e4567 1e-3 .inf 2026-01-05 +1 -0 ~ 99999999999999999999"
    listed = ", ".join(words.split())
    spec = load(
        f"%YAML 1.1\n---\ncommand: [echo, {listed}]\nmatrix:\n  on: [{listed}]\nworkdir: ~\ntimeout: ~", "j.yml"
    )
    assert spec.steps[0].command == ["echo", *words.split()]
    assert [cell["on"] for cell in cells(spec.matrix)] == words.split()
    assert (spec.workdir, spec.timeout) == ("~", None)


def test_toml_values_keep_their_spelling(load):
    spec = load('command = "x"\ntimeout = 01:30:00\n[matrix]\nv = [1e-3, 0.50, 0.5, 1_000, 2026-01-05, true, nan]')
    values = [cell["v"] for cell in cells(spec.matrix)]
    assert list(map(param_text, values)) == ["1e-3", "0.50", "0.5", "1000", "2026-01-05", "true", "nan"]
    assert spec.timeout == 5400


def test_yaml_anchors_and_merges(load):
    spec = load("steps:\n- &first {name: a, command: x, timeout: 5}\n- {name: b, <<: *first}\n---\n", "job.yaml")
    assert spec.steps == [Step(name="a", command="x", timeout=5), Step(name="b", command="x", timeout=5)]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(50))
BROKEN = {
    "toml twice": ("j.toml", 'command = "a"\ncommand = "b"', "line 2: not valid TOML", "given twice"),
    "yaml twice": ("j.yaml", "command: a\ncommand: b", "line 2", "'command' is given twice"),
    "json twice": ("j.json", '{"command": "a", "command": "b"}', "'command' is given twice"),
    "twice by case": ("j.json", '{"command": "a", "Command": "b"}', "command: is given twice"),
    "bare duration": ("j.toml", 'command = "a"\ntimeout = 30m', "line 2", "in quotes", "timeout = 30m"),
    "backslash": ("j.toml", 'command = "a\\d"\n', "single quotes"),
    "curly": ("j.toml", "command = \u201ca\u201d", "curly quotes"),
    "no-break": ("j.toml", 'command\u00a0= "a"', "no-break"),
    "yaml no-break": ("j.yaml", "name:\u00a0a\ncommand: b", "line 1", "no-break"),
    "fence": ("j.toml", '```toml\ncommand = "a"\n```', "line 1", "remove the ```"),
    "tab": ("j.yaml", "resources:\n\tgpus: 1", "line 2", "not tabs"),
    "bare reference": ("j.yaml", "command: [echo, ${x}]", "line 1", "in quotes"),
    "colon": ("j.yaml", "command: echo a: b", "in quotes"),
    "open quote": ("j.yaml", "name: a\ncommand: 'x\n\n", "line 2"),
    "bare star": ("j.yaml", "artifacts: [*.json]", "in quotes"),
    "colour": ("j.yaml", "name: a\ncommand: \x1b[31mx", "line 2", "control character"),
    "tag": ("j.yaml", "command: !!python/object/apply:os.getcwd []", "tag"),
    "documents": ("j.yaml", "command: a\n---\ncommand: b", "several YAML documents"),
    "version": ("j.yaml", "%YAML 1.9\n---\ncommand: a", "not valid YAML"),
    "bomb": ("j.yaml", BOMB, "aliases"),
    "cycle": ("j.yaml", "command: &a [*a]", "no anchor 'a'"),
    "comma": ("j.json", '{\n"command": "a",\n}', "not valid JSON", "comma"),
    "latin-1": ("j.toml", b'\ncommand = "caf\xe9"', "line 2 is not UTF-8"),
    "empty": ("j.toml", " \n", "empty"),
    "comments": ("j.yaml", "# later", "nothing to run"),
    "list": ("j.json", "[1]", "expected a table"),
    "large": ("j.yaml", "a: b\n" * 300_000, "1 MiB"),
    "long yaml": ("j.yaml", "- 1\n" * 50_001, "50,000 values"),
    "deep yaml": ("j.yaml", "- " * 100_000, "nested too deeply"),
    "deep json": ("j.json", "[" * 500_000, "nested too deeply"),
    "deep toml": ("j.toml", "a = " + "[" * 100_000, "nested too deeply"),
    "digits": ("j.toml", "repeat = " + "9" * 5000, "digits"),
    "hex digits": ("j.toml", "env.A = 0x" + "f" * 5000, "env.A", "too large"),
    "script": ("bench.sh", "echo", "put -- before it"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_file_is_named_with_its_fix(refusal, case):
    name, content, *expected = BROKEN[case]
    message = refusal(content, name)
    assert message.startswith(f"{name}: ")
    assert all(part in message for part in expected), message


def test_files_that_cannot_be_read(tmp_path):
    (tmp_path / "folder.toml").mkdir()
    (tmp_path / "endless.toml").symlink_to("/dev/zero")
    for name, cause in [("gone.toml", "no such file"), ("folder.toml", "directory"), ("endless.toml", "1 MiB")]:
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            load_job(tmp_path / name)


@pytest.mark.parametrize("name", FILES)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=80)
@given(position=st.integers(0, 1000), cut=st.integers(0, 20), typed=st.text("[]{}&*!:,=-?|>%'\"\\#\n\t \0.1e"))
def test_a_damaged_file_is_read_or_refused(load, name, position, cut, typed):
    text = (SAMPLES / name).read_text("utf-8")
    try:
        assert load(text[:position] + typed + text[position + cut :], name).steps
    except InputError as error:
        assert f"{name}: " in str(error)
