import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import msgspec
import pytest

from benchfleet.jobfile import job_folder, load_job, validate_spec
from benchfleet_proto.errors import InputError
from benchfleet_proto.spec import Check, JobSpec, Matrix, Resources, RuleSpec, Step

JOB = 'command = "x"\n'
STEP = '[[steps]]\nname = "a"\ncommand = "x"\n'
CHECK = STEP + '[[checks]]\nmetric = "m"\n'


def test_only_a_command_is_needed(load):
    assert load(JOB, "My sweep (2).toml") == JobSpec(name="My-sweep-2", steps=[Step(name="main", command="x")])


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (["/opt/bin/llama-bench", "-m", "a b"], "llama-bench"),
        (("g++",), "g"),
        (["["], "job"),
        ({"command": "A=1 ./run.sh --fast"}, "run.sh"),
    ],
)
def test_the_default_name_is_the_program(source, name):
    assert load_job(source).name == name


def test_python_values_are_read_and_left_unchanged():
    def source():
        return {"command": (Path("/bin/x"), 1), "timeout": timedelta(minutes=2), "resources": {"gpus": 1}, "env": {}}

    given = source()
    spec = load_job(given, {"gpus": 2, "env": {"A": 1}})
    assert (spec.steps[0].command, spec.timeout, spec.env) == (["/bin/x", "1"], 120, {"A": "1"})
    assert given == source()


def test_letter_case_pasted_spaces_and_quoted_numbers(load):
    spec = load(
        'Command = "x"\n" repeat " = " 3 "\nname = " a "\nsecrets = "TOKEN"\nactions = { GPU_OOM = "Fail" }\n'
        '[Resources]\nGPUs = 2.0\nlink = " XGMI"\nexclusive = "Yes"\ndisk = 2e11\non = "fw1 "'
    )
    assert (spec.name, spec.repeat, spec.secrets, spec.actions) == ("a", 3, ["TOKEN"], {"gpu_oom": "fail"})
    assert spec.resources == Resources(gpus=2, link="nvlink", exclusive=True, disk=200 * 10**9, on=("fw1",))


def test_against_is_a_step_before_it_is_a_number(load):
    checks = 'checks = [{ metric = "m", against = "1" }, { metric = "m", against = 1e-6 }]\n'
    spec = load(checks + 'steps = [{ name = "1", command = "x" }, { command = "y" }]')
    assert [check.against for check in spec.checks] == ["1", 1e-6]
    assert [step.name for step in spec.steps] == ["1", "step2"]


def test_the_folder_of_a_job_file_stays_out_of_the_spec(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert str(tmp_path).encode() not in msgspec.msgpack.encode(load(JOB + 'files = ["a.py"]'))
    assert (job_folder("sub/job.toml"), job_folder(["x"])) == (tmp_path / "sub", tmp_path)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (JOB + "timout = 5", "timout: unknown key; did you mean 'timeout'?"),
        (JOB + "max-attempts = 5", "max-attempts: unknown key; did you mean 'max_attempts'?"),
        (JOB + "retries = 5", "retries: unknown key; did you mean 'max_attempts'?"),
        (JOB + "gpus = 2", "gpus: unknown key; it belongs under resources"),
        (JOB + "gpu = 2", "gpu: unknown key; did you mean 'gpus', which belongs under resources?"),
        (JOB + "[resources]\ntimeout = 2", "resources.timeout: unknown key; it belongs at the top level"),
        (JOB + "[resources]\nzzz = 2", "resources.zzz: unknown key; choose from gpus, vram"),
        (JOB + '"\\u001b[2J" = 2', "'\\x1b[2j': unknown key"),
        (STEP + "allways = true", "steps#1.allways: unknown key; did you mean 'always'?"),
        ('[env]\nA = "1"\n' + JOB, "env.command: it belongs at the top level"),
        ('name = "a"', "there is nothing to run"),
        (JOB + STEP, "command: a job has either a command or steps"),
        ("command = []", "command: is empty"),
        ('command = [["a"]]', "command#1: expected text or a number, not a list"),
        ('command = ["a", "b\\u0000"]', "command#2: 'b\\x00' holds a NUL byte"),
        (JOB + 'name = "my job"', "name: 'my job' is not a name"),
        (JOB + 'wrapper = "toolbox run"', "wrapper: expected a list"),
        (JOB + 'timeout = "soon"', "timeout: 'soon' is not a duration"),
        (JOB + "timeout = -5", "timeout: '-5' is not a duration"),
        (JOB + "timeout = 0", "timeout: must be longer than 0"),
        (JOB + "repeat = 1.5", "repeat: expected a whole number from 1 to 1,000,000, not 1.5"),
        (JOB + "repeat = true", "repeat: expected a whole number"),
        (JOB + 'env = ["A=1"]', "env: expected a table"),
        (JOB + 'env = { "A-B" = "1" }', "env.A-B: 'A-B' cannot name a variable"),
        (JOB + 'secrets = ["$TOKEN"]', "secrets#1: '$TOKEN' cannot name a variable"),
        (JOB + 'secrets = ["A"]\nenv.A = "1"', "env.A: is also in secrets"),
        (JOB + 'files = ["a/../../b"]', "files#1: 'a/../../b' must lie inside"),
        (JOB + 'files = ["~/a"]', "files#1: '~/a' must lie inside"),
        (JOB + 'artifacts = ["/etc/*"]', "artifacts#1: '/etc/*' must lie inside"),
        (JOB + "resources.vram = 40", "resources.vram: 40 has no unit; write 40GiB"),
        (JOB + 'resources.link = "nvlnk"', "resources.link: cannot be 'nvlnk'; did you mean 'nvlink'?"),
        (JOB + 'resources.gpus = "many"', "resources.gpus: expected a count of GPUs"),
        (JOB + "resources.gpus = { min = 4, prefer = 2 }", "resources.gpus: prefer (2) is below min (4)"),
        (JOB + 'resources = { each = "node", nodes = 2 }', "resources.each: pins each job to one node"),
        (JOB + 'resources = { each = "pair", gpus = 4 }', 'resources.gpus: each = "pair" gives every job 2'),
        (JOB + 'resources = { each = "node_pair", near = true }', "resources.near: each = "),
        (JOB + "resources.expect = 8", "resources.expect: counts the jobs that each makes"),
        (STEP + STEP, "steps#2.name: 'a' is used twice"),
        (STEP * 101, "steps: a job may have 100 steps"),
        ('[[steps]]\nname = "a"', "steps#1: 'command' is missing"),
        (STEP + 'ready = "http://localhost"', "steps#1.ready: only a background step"),
        (STEP + 'background = true\nready = "localhost:80"', "steps#1.ready: expected a URL"),
        (STEP + "background = true", "steps: every step is in the background"),
        (CHECK + 'step = "aa"', "checks#1.step: there is no step 'aa'; did you mean 'a'?"),
        (CHECK + 'against = "b"', "checks#1.against: there is no step 'b'; choose from a"),
        (CHECK + 'step = "a"\nagainst = "a"', "checks#1.against: compares a step with itself"),
        (CHECK + "rel = 0.1", "checks#1.rel: a tolerance needs 'against'"),
        (CHECK + "against = 1\nabs = -1", "checks#1.abs: a tolerance cannot be negative"),
        (CHECK + "min = 2\nmax = 1", "checks#1.min: 2 is above max (1)"),
        (CHECK + "min = nan", "checks#1.min: expected a number"),
        (JOB + 'metrics.m.pattern = ""', "metrics.m.pattern: is empty"),
        (JOB + 'actions.gpu_om = "fail"', "actions: cannot be 'gpu_om'; did you mean 'gpu_oom'?"),
        (JOB + 'actions.crash = "none"', "actions.crash: cannot be 'none'"),
        (f'command = "{"x" * 600_000}"', "the job's definition takes 586 KiB, more than the limit of 512 KiB"),
    ],
    ids=lambda text: text[-40:],
)
def test_an_error_names_the_file_and_the_key(refusal, content, expected):
    assert refusal(content).startswith(f"job.toml: {expected}")


def test_a_secret_written_by_mistake_is_not_printed(refusal):
    assert "hunter2" not in refusal(JOB + 'secrets = ["TOKEN=hunter2"]')


def test_an_argument_that_is_not_utf8_is_refused():
    with pytest.raises(InputError, match=r"command#2: .* not UTF-8"):
        load_job(["cat", "caf\udce9"])


def test_the_text_of_an_escape_is_not_a_nul_byte():
    assert load_job(["printf", r"\u0000"]).steps[0].command == ["printf", r"\u0000"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"rules": [RuleSpec(id="r", pattern="x", category="oom")]}, "rules#1.category: there is no category"),
        ({"actions": {"nope": "fail"}}, "actions: there is no category"),
        ({"checks": [Check(metric="m", max=float("nan"))]}, "checks#1.max: expected a finite number"),
        ({"resources": Resources(gpus="4")}, "resources.gpus: expected a count"),
        ({"matrix": Matrix(axes={"a": [{}]})}, "matrix.a: each of its values must set 'a'"),
        ({"matrix": Matrix(axes={"a": [{"a": ["\0"]}]})}, "matrix.a#1: .* NUL"),
    ],
)
def test_a_spec_that_no_file_could_give_is_refused_too(fields, expected):
    with pytest.raises(InputError, match=expected):
        validate_spec(JobSpec(name="a", steps=[Step(name="main", command="x")], **fields))


def test_only_a_yaml_file_loads_the_yaml_library():
    script = "import sys, benchfleet.jobfile as j; j.load_job(['x']); print('ruamel.yaml' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
