"""The manual is true: its links lead somewhere, its commands run, and it has every code and key."""

import re
import shlex
import shutil
import sys

import jsonschema
import pytest
import yaml

from harness import examples
from harness.agent.health import slowness
from harness.cli import commands, run
from harness.diagnosis import spikes
from harness.diagnosis.failure import CODES as FAILURE_CODES
from harness.diagnosis.signatures import SIGNATURES
from harness.recipe import reference
from harness.recipe.document import read_document
from harness.recipe.fields import infer_types
from harness.recipe.load import load_recipe
from netprobe import cli
from netprobe.records.findings import CODES as FINDING_CODES
from tests.rigs.commands import ROOT, run_module

PAGES = [ROOT / "README.md", ROOT / "README.zh.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCE = "".join(path.read_text() for package in ("harness", "netprobe") for path in (ROOT / package).rglob("*.py"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def documented_commands():
    for page in PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S):
            for line in re.findall(
                r"^(?:\w+=\S+ )*python -m ((?:harness|netprobe).*)", block.replace("\\\n", " "), re.M
            ):
                yield tuple(shlex.split(re.split(" [|>] ", line)[0], comments=True))


def test_every_code_has_its_section_and_every_section_its_code():
    sections = re.findall(r"^### (.*)", (ROOT / "docs/reference/codes.md").read_text(), re.M)
    assert sorted(sections) == sorted({*FINDING_CODES, *FAILURE_CODES, slowness.CODE, spikes.CODE})
    raised = set(re.findall(r'(?<!config\.)\b(?:Finding|Failure|error)\(\s*"([a-z-]+)"', SOURCE)) | {
        each.code for each in SIGNATURES
    }
    assert raised <= set(sections)


@pytest.mark.parametrize("page", [page for page in PAGES if ".zh." in page.name], ids=lambda page: page.name)
def test_a_chinese_page_has_the_commands_and_codes_of_its_english_page(page):
    chinese, english = page.read_text(), page.with_name(page.name.replace(".zh", "")).read_text()

    def commands_of(text):
        """Recipes count too."""
        blocks = re.findall(r"```(sh|yaml)\n(.*?)```", text, re.S)
        return [shlex.split(block, comments=True) if kind == "sh" else yaml.safe_load(block) for kind, block in blocks]

    def codes_of(text):
        """Each code in order, with the keys, variables and commands that its section names."""
        sections = re.findall(r"^### (\S+)\n(.*?)(?=^##|\Z)", text, re.M | re.S)
        return [(code, set(re.findall("`([^`]+)`", body.replace("\n", " ")))) for code, body in sections]

    assert commands_of(english) or codes_of(english)
    assert commands_of(chinese) == commands_of(english)
    assert codes_of(chinese) == codes_of(english)


def test_every_bkcl_variable_in_the_source_is_documented():
    used = set(re.findall(r'"((?:BKCL|XCCL)_[A-Z0-9_]+)"', SOURCE))
    assert used
    assert used <= set(re.findall(r"`(BKCL_\w+)", (ROOT / "docs/reference/variables.md").read_text()))


def test_the_recipe_reference_is_current():
    for name, content in reference.files().items():
        assert (ROOT / "docs" / name).read_text() == content, "run `make docs`"


@pytest.fixture(scope="module")
def recipe_validator():
    schema = reference.json_schema()
    validator = jsonschema.validators.validator_for(schema)
    validator.check_schema(schema)
    return validator(schema)


@pytest.mark.parametrize("name", examples.names())
def test_the_json_schema_accepts_the_shipped_recipes_and_no_typo(recipe_validator, name):
    values = infer_types(read_document(ROOT / f"recipes/{name}.yaml").values)
    recipe_validator.validate(values)
    with pytest.raises(jsonschema.ValidationError):
        recipe_validator.validate(values | {"train": {"epoch": 1}})


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    paths = re.findall(r"`((?:harness|netprobe|tests|benchmarks)/[\w/.-]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_pages_that_messages_and_comments_name_exist():
    folders = ("harness", "netprobe", "recipes", "docker", "benchmarks", "tests")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".yaml")]
    files += [
        ROOT / name for name in ("Makefile", "deploy.mk", "pyproject.toml", "docker/Dockerfile", "docs/alerts.yml")
    ]
    named = {
        (str(file.relative_to(ROOT)), page, anchor)
        for file in files
        for page, anchor in re.findall(r"(?<![\w/])(docs/[\w/.-]+\.md)#?([\w-]*)", file.read_text())
    }
    assert named
    assert [each for each in named if not (ROOT / each[1]).exists()] == []
    assert [(file, page, anchor) for file, page, anchor in named if anchor not in {"", *anchors(ROOT / page)}] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("words", sorted(set(documented_commands())), ids=" ".join)
@pytest.mark.waits
def test_a_documented_command_runs(words, tmp_path):
    """Those that would start a job or need a run are taken as far as their arguments; other tests start such jobs."""
    module, *arguments = words
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    parser = {"netprobe": cli, "harness.run": run}.get(module)
    flags = parser.build_parser().parse_intermixed_args(own) if parser else commands.build_parser().parse_args(own)
    recipe = next((word for word in own if word.endswith(".yaml")), None)
    if own[:1] == ["convert"]:
        shutil.copy(ROOT / "tests/data/cases/erniekit-config.yaml", tmp_path / recipe)
    elif recipe:
        name = recipe.removesuffix(".yaml")
        examples.init(name if name in examples.names() else "ernie45-0.3b-sft", tmp_path).rename(tmp_path / recipe)
    if module == "harness.run":
        overrides = [word for word in flags.words if word != recipe]
        assert load_recipe(recipe and tmp_path / recipe, overrides, [] if recipe else [sys.executable])
    if "--dry-run" in own or own[:1] in (["init"], ["k8s"], ["slurm"], ["convert"]):
        result = run_module(*words, cwd=tmp_path, env={"HF_HUB_OFFLINE": 1})
        assert result.returncode == 0, result.stdout
