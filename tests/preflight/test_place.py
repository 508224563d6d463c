import pytest

from netprobe.control.place import Place, find_place
from netprobe.control.platforms import Given
from netprobe.launcher import place_hints
from netprobe.support.errors import InputError

SLURM_JOB = "SLURM_JOB_NUM_NODES=4 SLURM_JOB_NODELIST=n[1-4]"
OPEN_MPI = "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=1"
PADDLE_JOB = "PADDLE_NNODES=3 PADDLE_JOB_ID=j HOSTNAME=k8s-worker-2"


def env(text):
    return dict(word.split("=") for word in text.split())


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("", Place(1, 0, "127.0.0.1", 8090)),
        ("NNODES=4 NODE_RANK=3 MASTER_ADDR=n0", Place(4, 3, "n0", 8090)),
        ("NNODES=2 JOB_COMPLETION_INDEX=1 MASTER_ADDR=job-0.job", Place(2, 1, "job-0.job", 8090)),
        ("PADDLE_NNODES=3 PADDLE_MASTER=j-worker-0:36543 HOSTNAME=j-worker-2", Place(3, 2, "j-worker-0", 36543)),
        ("PADDLE_TRAINER_ID=1 PADDLE_TRAINERS_NUM=2 PADDLE_TRAINER_ENDPOINTS=a:2379,b:2379", Place(2, 1, "a", 2379)),
        ("PADDLE_TRAINER_ID=1 PADDLE_TRAINERS_NUM=2 PADDLE_TRAINERS=a,b", Place(2, 1, "a", 8090)),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=m MASTER_PORT=23456", Place(2, 1, "m", 23456)),
        ("RANK=1 WORLD_SIZE=16 PET_NNODES=2 PET_NODE_RANK=1 MASTER_ADDR=m", Place(2, 1, "m", 8090)),
        ("VC_TASK_INDEX=1 VC_MY_TASK_NUM=2 VC_MY_TASK_HOSTS=j-0.j,j-1.j", Place(2, 1, "j-0.j", 8090)),
        ("VK_TASK_INDEX=1 VC_WORKER_HOSTS=w-0.j,w-1.j VC_MASTER_HOSTS=m-0.j HOSTNAME=w-1", Place(3, 2, "m-0.j", 8090)),
        ("SLURM_NODEID=2 SLURM_JOB_NUM_NODES=5 SLURM_JOB_NODELIST=n[010,020-022],m1", Place(5, 2, "n010", 8090)),
        ("SLURM_NODEID=0 SLURM_JOB_NUM_NODES=4 SLURM_JOB_NODELIST=r[1-2]n[3,4]", Place(4, 0, "r1n3", 8090)),
        ("NNODES=2 NODE_RANK=1 RANK=9 WORLD_SIZE=16 MASTER_ADDR=[fd00::1]:99", Place(2, 1, "fd00::1", 99)),
        ("LWS_GROUP_SIZE=4 LWS_WORKER_INDEX=3 LWS_LEADER_ADDRESS=j-0.j.ns", Place(4, 3, "j-0.j.ns", 8090)),
        ("PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=m PET_MASTER_PORT=29500", Place(2, 1, "m", 29500)),
        (f"{SLURM_JOB} SLURM_NODEID=1 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=n[3-4]", Place(2, 1, "n3", 8090)),
        (f"{OPEN_MPI} MASTER_ADDR=m RANK=0 WORLD_SIZE=2", Place(4, 2, "m", 8090)),
        (f"{OPEN_MPI} {SLURM_JOB} SLURM_NODEID=1 SLURM_STEP_NUM_NODES=3", Place(4, 2, "n1", 8090)),
        ("PMI_SIZE=2 PMI_RANK=1 MPI_LOCALNRANKS=1 MASTER_ADDR=m", Place(2, 1, "m", 8090)),
        (f"PMI_SIZE=4 PMI_RANK=3 {SLURM_JOB} SLURM_NODEID=3", Place(4, 3, "n1", 8090)),
        (f"{PADDLE_JOB} PADDLE_MASTER=10.0.0.1:36543 POD_IP_DUMMY=10.0.0.1", Place(3, 0, "10.0.0.1", 36543)),
        ("NNODES=2 NODE_RANK=1 MASTER_ADDR=m MASTER_PORT=tcp://10.96.0.5:6379", Place(2, 1, "m", 8090)),
        ("NNODES=2 NODE_RANK=1 MASTER_ADDR=master MASTER_PORT=tcp://10.96.0.5:234", Place(2, 1, "master", 234)),
        ("NODE_RANK=0 MASTER_ADDR=localhost PADDLE_TRAINER_ENDPOINTS=a:1,a:2", Place(1, 0, "localhost", 8090)),
        ("NNODES=1 MASTER_ADDR=m PADDLE_TRAINERS=a,b", Place(1, 0, "m", 8090)),
    ],
)
def test_every_platform(variables, place):
    assert find_place(env(variables)) == place


def test_the_command_line_wins_over_the_environment_and_that_over_the_recipe():
    recipe = {"nnodes": Given("8", "recipe"), "master": Given("recipe:1", "recipe")}
    variables = env("NNODES=4 NODE_RANK=1 MASTER_ADDR=env")
    assert find_place(variables, recipe=recipe) == Place(4, 1, "env", 1)
    assert find_place(variables | {"MASTER_PORT": "2"}, {"nnodes": Given("2", "line")}, recipe) == Place(2, 1, "env", 2)


def test_a_platform_may_not_contradict_the_recipe():
    with pytest.raises(InputError, match="WORLD_SIZE says 16 nodes, but the recipe says 2"):
        find_place(env("RANK=1 WORLD_SIZE=16 MASTER_ADDR=m"), recipe={"nnodes": Given("2", "the recipe")})


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        ("NNODES=two", "NNODES is 'two'"),
        ("NNODES=4097", "from 1 to 4096"),
        ("NNODES=2 MASTER_ADDR=m", "set NODE_RANK"),
        ("NNODES=2 NODE_RANK=1", "set MASTER_ADDR"),
        ("NNODES=2 NODE_RANK=2 MASTER_ADDR=m", "NODE_RANK is '2'"),
        ("JOB_COMPLETION_INDEX=1", "set NNODES"),
        ("JOB_COMPLETION_INDEX=0", "set NNODES"),
        ("NODE_RANK=0 MASTER_ADDR=127.0.0.2", "MASTER_ADDR is '127.0.0.2', but no node count"),
        ("NODE_RANK=0 PADDLE_TRAINERS=a,b", "PADDLE_TRAINERS is 'a,b', but no node count"),
        ("OMPI_COMM_WORLD_SIZE=16 OMPI_COMM_WORLD_LOCAL_SIZE=8", "--map-by ppr:1:node"),
        ("PMI_SIZE=16 MPI_LOCALNRANKS=8", "-ppn 1"),
        (OPEN_MPI, "OMPI_COMM_WORLD_SIZE says 4 nodes: set MASTER_ADDR"),
        ("MASTER_PORT=70000", "MASTER_PORT is '70000'"),
        ("MASTER_ADDR=a;b", "MASTER_ADDR is 'a;b'"),
    ],
)
def test_a_wrong_place_names_its_variable(variables, names):
    with pytest.raises(InputError, match=names):
        find_place(env(variables))


def test_a_launcher_line_gives_the_place_but_its_script_does_not():
    line = ["python", "-m", "paddle.distributed.launch", "--master=n0:77", "--nnodes", "2", "--rank", "1", "t.py"]
    assert find_place({}, recipe=place_hints([*line, "--rank", "8"])) == Place(2, 1, "n0", 77)
    assert place_hints(["python", "t.py", "--rank", "8"]) == {}
