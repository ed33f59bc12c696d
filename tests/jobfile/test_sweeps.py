import pytest

from benchfleet.jobfile import load_job
from benchfleet_proto.matrix import cell_bound, cells

MATRIX = 'command = "x"\n[matrix]\n'
BACKENDS = 'backend = [{ name = "rocm", box = "a" }, { name = "vulkan", box = "b" }]\n'


def column(spec, key):
    return [cell.get(key) for cell in cells(spec.matrix)]


@pytest.fixture
def models(tmp_path):
    for name in ["b.gguf", "a b.gguf", "big/c-00001-of-2.gguf", "big/c-00002-of-2.gguf", "old/d.gguf", "notes.txt"]:
        (tmp_path / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "models" / name).touch()
    return tmp_path / "models"


@pytest.mark.parametrize("start", ["models", "~/models"])
def test_a_glob_is_sorted_and_relative_to_the_file(load, models, monkeypatch, start):
    monkeypatch.setenv("HOME", str(models.parent))
    spec = load(MATRIX + f'model = {{ glob = "{start}/**/*.gguf", exclude = ["c-0000[2-9]-of-*", "old/*"] }}')
    assert column(spec, "model") == [str(models / name) for name in ["a b.gguf", "b.gguf", "big/c-00001-of-2.gguf"]]


def test_the_job_file_may_lie_in_a_folder_that_looks_like_a_pattern(load, tmp_path):
    (tmp_path / "[old]").mkdir()
    spec = load(MATRIX + 'file = ["first", { glob = ["*.toml", "j*"] }]', "[old]/job.toml")
    assert column(spec, "file") == ["first", str(tmp_path / "[old]/job.toml")]


def test_a_glob_goes_to_the_node_that_on_names(load, refusal, models):
    def glob(pattern, node):
        return [f"/{node}/{pattern}/{name}" for name in ("2", "1", "skip")] if node != "bare" else []

    content = MATRIX + 'model = { glob = "models", exclude = "skip" }\n'
    on_a = content + '[resources]\non = ["a", "c"]'
    assert column(load(on_a, glob=glob), "model") == ["/a/models/1", "/a/models/2"]
    assert column(load(on_a, overrides={"on": ["b"]}, glob=glob), "model") == ["/b/models/1", "/b/models/2"]
    assert column(load(content, glob=glob), "model") == column(load(on_a), "model") == [str(models)]
    assert "matches nothing on the node 'bare'" in refusal(content, overrides={"on": "bare"}, glob=glob)


def test_set_replaces_picks_and_adds(load):
    chosen = {"new": ["1", "3.10", "007", "0.5", "true"], "backend": ["vulkan"], "model": ["m"]}
    spec = load(MATRIX + 'model = { glob = "nothing/*" }\n' + BACKENDS, overrides={"set": chosen})
    assert list(spec.matrix.axes) == ["model", "backend", "new"]
    assert cells(spec.matrix)[0] == {"model": "m", "backend": "vulkan", "backend_box": "b", "new": 1}
    assert repr(column(spec, "new")) == "[1, '3.10', '007', 0.5, True]"


def test_set_has_the_last_word_on_keys_of_tables_and_overrides(load):
    content = MATRIX + BACKENDS + 'set = [{ where = { backend = "rocm" }, backend_box = "c", other = 1 }]'
    spec = load(content, overrides={"set": {"backend_box": ["z"]}})
    assert (column(spec, "backend_box"), column(spec, "other")) == (["z", "z"], [1, None])


def test_set_may_supply_a_key_that_the_file_leaves_open(load):
    spec = load('command = "x"\nresources.gpus = "${tp}"', overrides={"set": {"tp": ["1", "2"]}})
    assert (spec.resources.gpus, column(spec, "tp")) == ("${tp}", [1, 2])


def test_only_cells_that_will_run_must_make_sense(load):
    spec = load(
        'resources.gpus = "${tp}"\nsteps = [{ command = ["x", "${extra}", "${HOME}"], when = { tp = 2 } }]\n'
        '[matrix]\ntp = [1, 2, "auto"]\nPATH = ["a"]\nexclude = { tp = "auto" }\n'
        "set = { where = { tp = 2 }, extra = 1 }"
    )
    assert column(spec, "extra") == [None, 1]


def test_a_condition_may_name_a_value_that_is_not_in_the_matrix_today(load):
    content = MATRIX + "v = [3.9, 3.10]\nexclude = [{ v = [3.10, 2.7] }]"
    assert column(load(content), "v") == [3.9]
    assert column(load(content, overrides={"set": {"v": ["3.1"]}}), "v") == [3.1]


def test_the_largest_sweep_is_accepted():
    spec = load_job({"command": "x", "matrix": {"a": range(1000), "b": range(1000), "exclude": [{"a": 1, "b": 2}]}})
    assert cell_bound(spec.matrix) == 1_000_000


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('a = ["x", "y"]\nexclude = [{ a = " X" }]', "matrix.exclude#1.a: no cell has ' X'; did you mean 'x'?"),
        ("a = [0.5]\nset = [{ where = { a = 0.50 }, b = 1 }]", "matrix.set#1.where.a: no cell has '0.50'"),
        ("a = []", "matrix.a: has no values"),
        ('a = [1, "1"]', "matrix.a: lists '1' twice"),
        ("a = [1]\nexclude = [{ a = 1 }]", "matrix.exclude: leaves no cell"),
        ("fa = [1]\nexclude = [{ faa = 1 }]", "matrix.exclude#1: the matrix has no key 'faa'; did you mean 'fa'?"),
        ("a = [1]\nexclude = [{ a = [] }]", "matrix.exclude#1.a: an empty list"),
        ("a = [1]\nset = [{ b = 1 }]\nexclude = [{ b = 1 }]", "matrix.exclude#1: 'b' comes from 'set'"),
        (
            "a = [1]\nexlude = [{ a = 1 }]",
            "matrix.exlude#1: a table on an axis needs a name; or did you mean 'exclude'",
        ),
        ("a = [1]\nset = [{ where = { b = 1 }, c = 1 }]", "matrix.set#1.where: the matrix has no key 'b'"),
        ("a = [1]\nset = [{ when = { a = 1 }, c = 1 }]", "matrix.set#1.when: only 'where' takes a table"),
        ("a = [1]\nset = [{ where = { a = 1 } }]", "matrix.set#1: sets nothing"),
        ('a = [{ box = "x" }]', "matrix.a#1: a table on an axis needs a name"),
        ('a = { glob = "*.gguf" }', "matrix.a: '*.gguf' matches nothing in"),
        ('a = { glob = "*", exclude = "*" }', "matrix.a.exclude: leaves none"),
        ('a = { glob = "*", exlude = "*" }', "matrix.a.exlude: unknown key; did you mean 'exclude'?"),
        (BACKENDS + "backend_box = [1]", "matrix.backend_box: the axis 'backend' also sets 'backend_box'"),
        ("batch-size = [1]", "matrix.batch-size: 'batch-size' cannot name a variable"),
        ('PATH = ["a"]', "matrix.PATH: a string command gets matrix keys as variables"),
        ('a = [1]\nset = [{ LD_PRELOAD = "a" }]', "matrix.set#1.LD_PRELOAD: a string command"),
        ("BENCHFLEET_PORT = [1]", "matrix.BENCHFLEET_PORT: names that start with BENCHFLEET_"),
        ('a = [1]\ntimeout = "5m"', "matrix.timeout: it belongs at the top level"),
        ('a = [1]\n[resources]\nsame_node = ["b"]', "resources.same_node: the matrix has no key 'b'"),
        ('[resources]\ngpus = "${tp}"', "resources.gpus: the matrix has no key 'tp'; add it"),
        ('tp = [1, 2.5]\n[resources]\ngpus = "${tp}"', "resources.gpus: tp can be 2.5, which is not a count"),
        (
            'tp = [1, 8]\n[resources]\ngpus = { min = "${tp}", prefer = 4 }',
            "resources.gpus: prefer (4) is below min (8)",
        ),
        ('a = [{ name = 1, b = 1 }, { name = 2 }]\n[env]\nB = "${a_b}"', "env: ${a_b} has no value where a='2'"),
        ("".join(f"k{n} = [1, 2]\n" for n in range(40)), "matrix: 1,099,511,627,776 cells is more than the 1,000,000"),
    ],
    ids=lambda text: text[:40],
)
def test_a_faulty_sweep_is_refused(refusal, content, expected):
    assert refusal(MATRIX + content).startswith(f"job.toml: {expected}")


def test_repeats_count_towards_the_limit(refusal):
    assert "2 cells × 500,001 repeats" in refusal("repeat = 500_001\n" + MATRIX + "a = [1, 2]")


def test_when_names_a_key_of_the_matrix(refusal):
    message = refusal('steps = [{ command = "x", when = { formt = "csv" } }]\nmatrix.format = ["csv"]')
    assert message == "job.toml: steps#1.when: the matrix has no key 'formt'; did you mean 'format'?"
