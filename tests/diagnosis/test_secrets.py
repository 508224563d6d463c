"""Secrets are planted in every input, and every output is searched for them. All of them are made up."""

import asyncio
import base64
import json
import sys

import pytest

from harness.agent.workers.children import Child, Children, Listener
from harness.diagnosis.explain import explain
from harness.planning import identity
from harness.recipe.load import load_recipe
from harness.runfolder.paths import RunFolder
from harness.runfolder.state import read_state
from harness.runfolder.writer import Writer
from netprobe.support.redact import Redactor
from tests.rigs.commands import clean_env, run_module
from tests.rigs.nodes import LoopbackNodes

URL = "https://files.invalid/a.jsonl?X-Amz-Expires=60&X-Amz-Signature=planted%2Fsignature"
KEY = "q7Zt2LmX9vB4nR8cW1yK"
PEM_LINE = base64.b64encode(bytes(range(40, 88))).decode()
PEM = f"-----BEGIN PRIVATE KEY-----\n{PEM_LINE}\nplanted0==\n-----END PRIVATE KEY-----"


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("a.py --api-key=abc --lr 1", "a.py --api-key=*** --lr 1"),
        ("a.py --password abc --lr 1", "a.py --password *** --lr 1"),
        ("a.py --password 'a b c' --token 12345", "a.py --password '***' --token ***"),
        ("['a.py', '--hub_token', 'abcdefg', '--lr']", "['a.py', '--hub_token', '***', '--lr']"),
        ("env {'HF_TOKEN': 'token a\\'b', 'LANG': 'C'}", "env {'HF_TOKEN': '***', 'LANG': 'C'}"),
        ("env {'BOS_SK': 'cut off he", "env {'BOS_SK': '***"),
        ('{"clientSecret":"abc","n":1}', '{"clientSecret":"***","n":1}'),
        (r'"{\"password\": \"abc\"}"', r'"{\"password\": \"***\"}"'),
        ("Namespace(wandb_key='0a1b2c3d4e', lr=1)", "Namespace(wandb_key='***', lr=1)"),
        ("+ export AWS_SECRET_ACCESS_KEY=a/b+c", "+ export AWS_SECRET_ACCESS_KEY=***"),
        ("wandb_api_key                 : abcdef", "wandb_api_key                 : ***"),
        ("Authorization: Bearer abc.def", "Authorization: Bearer ***"),
        (f"GET {URL}.", "GET https://files.invalid/a.jsonl?***."),
        ("with url: /a?sv=1&sig=abc (Caused by", "with url: /a?*** (Caused by"),
        ("İ ftp://me:abc@host password=abc", "İ ftp://***@host password=***"),
        ("|   HF_TOKEN      abc123     |", "|   HF_TOKEN      ***     |"),
        ("  api_key ........ abc123\n  lr ........ 1", "  api_key ........ ***\n  lr ........ 1"),
        ("[('HF_TOKEN', 'abc123'), ('LANG', 'C')]", "[('HF_TOKEN', '***'), ('LANG', 'C')]"),
        ("got eyJ0123456789ab.eyJ0123456789cd.ef-01 back", "got *** back"),
        ("logged in with hf_" + "aB3" * 11, "logged in with ***"),
        ("+ curl -u me:abc https://host/a", "+ curl -u me:*** https://host/a"),
        ("['curl', '--user', 'me:abc']", "['curl', '--user', 'me:***']"),
        (
            "POST https://chat.invalid/bot/v2/hook/0a1b2c3d-4e5f-6a7b failed",
            "POST https://chat.invalid/bot/v2/hook/*** failed",
        ),
        ("{'API_KEYS': 'a,b', 'FEISHU_WEBHOOK': 'c'}", "{'API_KEYS': '***', 'FEISHU_WEBHOOK': '***'}"),
        (PEM, "-----BEGIN PRIVATE KEY-----\n***\n-----END PRIVATE KEY-----"),
        (json.dumps(PEM), r'"-----BEGIN PRIVATE KEY-----\n***\n-----END PRIVATE KEY-----"'),
        (f"{PEM_LINE}\n", "***\n"),
    ],
)
def test_what_looks_like_a_secret_is_masked(text, masked):
    assert Redactor().text(text) == masked == Redactor().text(masked)


@pytest.mark.parametrize(
    "text",
    [
        "--tokenizer ernie-tokenizer --max_new_token 512000 --text_key content --use_auth_token True",
        "eos_token='</s>' image_token='<|IMAGE|>' ms/token: 12.345678 tokens: 1234567",
        "KeyError: 'HF_TOKEN'\nmissing key: layers.0.weight, mask=attention_mask task=summarise-2",
        "env.HF_TOKEN: must be text; a.py --no-password --lr 1",
        "unset ['HF_TOKEN', 'LANG']; the password  is wrong",
        "https://hub.invalid/models?page=2 disk-0123456789abcdefghijklmnop",
        "python -u a.py --url http://host:80 missing_keys: ['a'] " + "0123abcd" * 8,
        "0123abcd" * 8,
        pytest.param("PRIVATE KEY-----" + " " * 20_000, id="a-pattern-must-not-backtrack-for-minutes"),
    ],
)
def test_harmless_text_is_kept(text):
    assert Redactor().text(text) == text


def test_a_given_secret_is_masked_without_its_name():
    command = ["a.py", "--password", 'it\'s "mine"', "--api-key=two words", "--data", URL, "--text_key", "content"]
    redactor = Redactor({"DB": "pg://me:hunter22@db", "SSH_KEY": "line-one\nline-two"}, inputs=command)
    shown = [command[2], repr(command[2])[1:-1], "two words", "planted/signature", "hunter22", "line-two"]
    assert redactor.text(" ".join([*shown, "content"])) == "*** " * len(shown) + "content"


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("ROBOT", "https://chat.invalid/a", False),
        ("MODE", "word", False),
        ("ACCOUNT", "123456789012", False),
        ("MY_PASSWORD", "1234", False),
        ("PADDLE_CLOUD", KEY, False),
        ("WORKERS", "4", True),
        ("FLAGS_allocator_strategy", "auto_growth", True),
        ("BKCL_RDMA_NICS", "enP5p1s0f0np0,enP5p1s0f1np1", True),
        ("HF_ENDPOINT", "https://hub.invalid", True),
    ],
)
def test_a_value_of_env_is_shown_only_if_it_is_known_to_be_harmless(name, value, shown):
    recipe = {"env": {name: value, "UNSET": None}}
    assert Redactor(inputs=recipe).values(recipe)["env"] == {name: value if shown else "***", "UNSET": None}


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("python -u a.py --lr 1e-5 --schedule cosine --data=/sets/ERNIE-4.5/a.jsonl out/ --bf16 -p 8080", None),
        (f"python -m pkg.train model.dtype=bfloat16 /hub/snapshots/{'0a1b' * 10}/ERNIE", None),
        (f"a.py {KEY} swordfish --id={KEY} /{KEY} {KEY}==", "a.py *** *** --id=*** *** ***"),
        ("a.py -p word -pswordfish -u me:pw --wandb-key word", "a.py -p *** -p*** -u *** --wandb-key ***"),
        ("env ROBOT=swordfish a.py https://chat.invalid/a", "env ROBOT=*** a.py ***"),
    ],
)
def test_a_word_of_the_command_is_stored_only_if_it_is_known_to_be_harmless(command, shown):
    recipe = {"command": command.split()}
    stored = Redactor(inputs=recipe).values(recipe)
    assert " ".join(stored["command"]) == (shown or command) and Redactor().values(stored) == stored


def test_a_log_keeps_its_ordinary_words_and_a_report_does_not():
    env = {"MODE": "training", "SETS": "/mnt/sets", "BASE": "baidu-ernie", "BOTS": f"first-1,https://a.invalid/{KEY}"}
    redactor = Redactor(inputs={"name": "baidu-ernie-sft", "env": env, "command": ["a.py", "resnet50"]})
    line = "training resnet50 on /mnt/sets from baidu-ernie"
    assert redactor.text(f"{line}: first-1, url /{KEY}") == f"{line}: ***, url /***"
    assert redactor.for_others(line) == "*** *** on /mnt/sets from baidu-ernie"


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
def test_a_given_secret_is_masked_in_base64(user):
    shown = Redactor({"A_TOKEN": KEY}).text(base64.b64encode(f"{user}:{KEY}".encode()).decode())
    assert "***" in shown and len(shown) <= 15


def test_a_secret_that_is_printed_in_two_parts():
    script = "import os, time; os.write(1, b'it is plant'); time.sleep(0.6); os.write(1, b'ed-value.')"

    async def output():
        texts, exited = [], asyncio.Event()

        async def take(_, text):
            texts.append(text)

        child = Child(0, [sys.executable, "-c", script], clean_env())
        children = Children(
            [child], Listener(take, print, lambda _: exited.set()), Redactor({"A_KEY": "planted-value"})
        )
        await children.start()
        await asyncio.wait_for(exited.wait(), 60)
        await children.kill()
        return "".join(texts)

    assert asyncio.run(output()).strip() == "it is ***."


def test_the_writer_masks_all_but_the_fields_that_programs_compare(tmp_path):
    async def write():
        writer = Writer(RunFolder(tmp_path), 0, print, Redactor({"PASSWORD": "failed"}))
        writer.json(tmp_path / "a.json", {"state": "failed", "log": ["it is failed"]})
        writer.timeline("failure", message="it is failed")
        await writer.flush()

    asyncio.run(write())
    assert json.loads((tmp_path / "a.json").read_text()) == {"state": "failed", "log": ["it is ***"]}
    assert json.loads((tmp_path / "timeline.jsonl").read_text())["message"] == "it is ***"


def test_explain_masks_what_a_launcher_has_dumped(tmp_path):
    (tmp_path / "a.log").write_text(
        "RuntimeError: the hub refused planted-1\n"
        "Container rank 1 status failed cmd ['a.py', '--password', 'planted-2'] code 1 log workerlog.1\n"
        f"env {{'HF_TOKEN': 'planted-1', 'COLOURS': '{'a, ' * 2640}', 'MY_PASS': 'planted-3', 'DATA': '{URL}'}}\n"
    )
    text = explain([tmp_path / "a.log"])
    assert "the hub refused ***" in text and "planted" not in text


def everything(folder, *outputs):
    return {path.name: path.read_text() for path in folder.rglob("*") if path.is_file()} | dict(enumerate(outputs))


@pytest.mark.waits
def test_no_output_of_a_failed_job_holds_a_secret(tmp_path):
    script = (
        "import os, sys; words = [word.split('=')[-1] for word in sys.argv[1:]] + [os.environ['A_TOKEN']];"
        "print(sys.argv, dict(os.environ)); raise RuntimeError(f'refused {words}, {len(words[-1])} long')"
    )
    command = [sys.executable, "-c", script, "--api-key=planted-1", "--password", "planted 2", "--data", URL]
    arguments = ["output_dir=run", "recovery.max_restarts=0", "env.A_TOKEN=planted-3", "--", *command]
    env = {"MY_SECRET": "planted-4", "HARNESS_TERMINATION_LOG": tmp_path / "termination"}
    job = run_module("harness.run", *arguments, cwd=tmp_path, env=env)
    others = [
        run_module("harness.run", "--dry-run", *arguments, cwd=tmp_path),
        run_module("harness.run", "--password", "planted-5", "no.such.key=1", cwd=tmp_path),
        run_module("harness", "explain", "run", cwd=tmp_path),
    ]
    outputs = everything(tmp_path, job.stdout, *(result.stdout for result in others))
    assert job.returncode == 4 and "9 long" in job.stdout
    assert outputs.keys() >= {"run.json", "timeline.jsonl", "failure.json", "report.html", "termination"}
    assert [name for name, text in outputs.items() if "planted" in text] == []


@pytest.mark.waits
def test_secrets_without_a_telling_name_reach_no_report(tmp_path):
    (tmp_path / "a.py").write_text(
        "import os, sys\nraise RuntimeError([sys.argv, *(os.environ[name] for name in ('ROBOT', 'POOL', 'IDENTITY'))])"
    )
    env = {"ROBOT": "https://chat.invalid/planted", "POOL": "planted-1,planted-2", "IDENTITY": PEM}
    command = [sys.executable, "a.py", KEY, "positional-3", "-u", "me:planted-4", "-p", "planted-5"]
    (tmp_path / "job.yaml").write_text(json.dumps({"env": env, "command": command}))
    job = run_module("harness.run", "job.yaml", cwd=tmp_path)
    outputs = everything(tmp_path / "runs", job.stdout)
    assert job.returncode == 4 and "RuntimeError" in outputs["report.html"]
    assert [name for name, text in outputs.items() if any(each in text for each in ("planted", KEY, PEM_LINE))] == []
    assert {name for name, text in outputs.items() if "positional-3" in text} == {0, "worker-0.log"}


def test_nodes_that_differ_in_a_secret_are_told_so_without_it(tmp_path):
    line = [sys.executable, "-m", "harness.run", "--", "true", "--password"]
    with LoopbackNodes(2, tmp_path) as nodes:
        results = nodes.run_all(lambda node: [*line, f"planted-{node}"])
    assert [(result.returncode, "[job-mismatch]" in result.output) for result in results] == [(3, True)] * 2
    outputs = everything(tmp_path, *(result.output for result in results))
    assert [name for name, text in outputs.items() if "planted" in text] == []


def test_each_node_may_take_its_own_secret_from_its_environment():
    assert len({Redactor({"A_TOKEN": own}).comparable(f"a.py --token {own}") for own in ("first-1", "other-2")}) == 1


def test_a_key_in_train_extra_is_no_part_of_the_runs_identity(tmp_path):
    run_module("harness", "init", "demo", cwd=tmp_path)
    own = identity(load_recipe(str(tmp_path / "demo.yaml"), ["train.extra.wandb_api_key=planted-1"]))
    assert "planted" not in str(own)
    stored = own | {"train.extra": '{"wandb_api_key": "planted-2"}'}  # as an earlier release wrote it
    (tmp_path / "run.json").write_text(json.dumps({"version": 1, "identity": stored}))
    assert read_state(RunFolder(tmp_path)).identity == own


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ({"api_keys": "planted-1"}, None),
        ({"private_key": PEM}, None),
        (
            {"hook": "https://chat.invalid/hook/planted-0123456789?sig=a"},
            {"hook": "https://chat.invalid/hook/planted-0123456789?***"},
        ),
    ],
)
def test_a_run_that_the_release_stored_with_less_masking_is_the_same_run(tmp_path, value, stored):
    run_module("harness", "init", "demo", cwd=tmp_path)
    own = identity(load_recipe(str(tmp_path / "demo.yaml"), [f"train.extra={json.dumps(value)}"]))
    earlier = own | {"train.extra": json.dumps(stored or value)}
    (tmp_path / "run.json").write_text(json.dumps({"version": 2, "identity": earlier}))
    assert read_state(RunFolder(tmp_path)).identity == own and "planted" not in str(own)
