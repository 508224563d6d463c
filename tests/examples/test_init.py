import pytest

from harness.examples import init, names
from harness.recipe.load import load_recipe
from netprobe.support.errors import InputError
from tests.rigs.commands import ROOT, run_module


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    for name in names():
        init(name, folder)
    return folder


@pytest.mark.parametrize("name", names())
@pytest.mark.waits
def test_a_shipped_recipe_passes_its_dry_run_wherever_it_is_written(everything, name):
    recipe = load_recipe(everything / f"{name}.yaml", [])
    assert recipe.name == name
    nodes = ["--local-nodes", 2] if "demo" in name else []
    env = {"HF_HOME": everything / "hub", "PPNLP_HOME": everything / "hub", "HF_HUB_OFFLINE": 1}
    result = run_module("harness.run", f"{name}.yaml", "--dry-run", *nodes, cwd=everything, env=env)
    assert result.returncode == 0, result.stdout
    assert "does not fit" not in result.stdout
    assert not (everything / "runs").exists()


def test_init_twice_changes_nothing_and_keeps_a_model_that_is_there(tmp_path):
    init("ernie3-demo", tmp_path)
    (tmp_path / "ernie3-demo/model/model.safetensors").write_text("mine")
    before = contents(tmp_path)
    init("ernie3-demo", tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("mine", ["demo.yaml", "demo/eval.jsonl", "demo"])
def test_a_users_file_is_never_overwritten(tmp_path, mine):
    (tmp_path / mine).parent.mkdir(exist_ok=True)
    (tmp_path / mine).write_text("mine")
    with pytest.raises(InputError, match=f"{mine}: "):
        init("demo", tmp_path)
    assert contents(tmp_path) == {mine: b"mine"}


def test_an_unknown_name_gets_the_list(tmp_path):
    with pytest.raises(InputError, match=r"(?s)no shipped recipe '\.\./dmeo'.*demo, ernie3-base-zh"):
        init("../dmeo", tmp_path)


def test_the_demo_model_is_the_same_on_every_node(everything, tmp_path):
    """Another process has another hash seed."""
    assert run_module("harness", "init", cwd=tmp_path).returncode == 0
    assert contents(tmp_path / "demo") == contents(everything / "demo")
    assert (tmp_path / "demo.yaml").read_bytes() == (ROOT / "recipes/demo.yaml").read_bytes()


@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]])
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=absent.jsonl", "data.train: there is no file {}/absent.jsonl"),
        ("data.eval=broken.jsonl", "{}/broken.jsonl:2: not valid JSON"),
        ("parallel.tp=3", "Layouts that would work"),
    ],
)
@pytest.mark.waits
def test_bad_input_is_exit_2_with_its_place_and_nothing_is_overwritten(
    everything, tmp_path, override, message, dry_run
):
    (tmp_path / "broken.jsonl").write_text('{"src": "a", "tgt": "b"}\n{"src": "a", "tg\n')
    before = contents(everything)
    result = run_module("harness.run", everything / "demo.yaml", override, "--local-nodes", 2, *dry_run, cwd=tmp_path)
    assert result.returncode == 2, result.stdout
    assert message.format(tmp_path) in result.stdout
    assert "Traceback" not in result.stdout
    assert contents(everything) == before
