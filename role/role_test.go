package role

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// vars is NAME=VALUE pairs separated by '|'. The last value of a name counts.
func getenv(vars string) func(string) string {
	values := map[string]string{}
	for pair := range strings.SplitSeq(vars, "|") {
		name, value, _ := strings.Cut(pair, "=")
		values[name] = value
	}
	return func(name string) string { return values[name] }
}

func detect(t *testing.T, vars string) Role {
	t.Helper()
	r, err := Detect(Options{Getenv: getenv(vars)})
	require.NoError(t, err)
	return r
}

const (
	srun       = "SLURM_PROCID=1|SLURM_STEP_NUM_TASKS=3|SLURM_JOB_ID=7|SLURM_STEP_ID=2|"
	twoNodes   = "RANK=5|WORLD_SIZE=8|LOCAL_WORLD_SIZE=4|TORCHELASTIC_ERROR_FILE=/t/none_ab/attempt_0/1/error.json|"
	openMPI    = "OMPI_COMM_WORLD_RANK=3|OMPI_COMM_WORLD_SIZE=8|PMIX_RANK=3|PMIX_NAMESPACE=prterun-a-1@1|"
	hydra      = "PMI_RANK=2|PMI_SIZE=4|MPI_LOCALRANKID=0|"
	pyTorchJob = "RANK=1|WORLD_SIZE=8|PET_NODE_RANK=1|PET_NNODES=2|PET_NPROC_PER_NODE=4|"
	pod        = "KUBERNETES_SERVICE_HOST=127.0.0.1|"
	jobSet     = "JOB_COMPLETION_INDEX=1|JOB_COMPLETIONS=4|JOBSET_JOB_INDEX=2|JOBSET_REPLICAS=3|JOBSET_UID=u|JOBSET_RESTART_ATTEMPT=5|"
	cluster    = "PADDLE_PSERVERS_IP_PORT_LIST=s:1,s:2,s:3|PADDLE_TRAINERS_NUM=2|PADDLE_TRAINER_ENDPOINTS=a:1,b:1|"
	trainer    = cluster + "TRAINING_ROLE=TRAINER|PADDLE_TRAINER_ID=1|POD_IP=b|PADDLE_PORT=1|"
	server     = cluster + "TRAINING_ROLE=PSERVER|PADDLE_TRAINER_ID=0|POD_IP=s|PADDLE_PORT=3|"
	stages     = "PADDLE_ALL_HETER_TRAINER_IP_PORT_LIST=h:1,h:2|STAGE_NUM=2|PADDLE_STAGE_TRAINERS_NUM=[2, 2]|"
	first      = trainer + stages + "STAGE_ID=1|PADDLE_NEXT_HETER_TRAINER_IP_PORT_LIST=h:1,h:2|"
	heter      = cluster + stages + "TRAINING_ROLE=HETER_TRAINER|POD_IP=h|PADDLE_PORT=1|STAGE_ID=2|HETER_DEVICE_TYPE=gpu|" +
		"PADDLE_PREVIOUS_HETER_TRAINER_IP_PORT_LIST=a:1,b:1|"
)

func TestPlacement(t *testing.T) {
	for _, tc := range []struct {
		name, vars string
		rank, size int
		launch     string
	}{
		{"nothing", "", 0, 1, ""},
		{"own variables win", srun + twoNodes + "CKPT_RANK= 0 |CKPT_WORLD_SIZE=2|CKPT_LAUNCH=x", 0, 2, "x"},
		{"only the launch ID given", twoNodes + "CKPT_LAUNCH=x", 5, 8, "x"},
		{"torchrun on two nodes", twoNodes, 5, 8, ""},
		{"torchrun inside srun", srun + twoNodes, 5, 8, "slurm-7-0-2-8-0"},
		{"torchrun inside srun, after a node joined", srun + twoNodes + "WORLD_SIZE=12|MASTER_PORT=99", 5, 12, "slurm-7-0-2-12-99"},
		{"Open MPI", openMPI, 3, 8, ""},
		{"Open MPI whose daemons srun started", srun + openMPI, 3, 8, ""},
		{"torchrun inside Open MPI", openMPI + twoNodes, 5, 8, ""},
		{"MPICH", srun + hydra, 2, 4, ""},
		{"Intel MPI", hydra + "I_MPI_HYDRA_UUID=98-3a", 2, 4, "mpi-98-3a"},
		{"srun with PMI", srun + "PMI_RANK=1|PMI_SIZE=3|PMIX_RANK=1", 1, 3, "slurm-7-0-2"},
		{"PyTorchJob's pod", pyTorchJob, 1, 2, ""},
		{"PyTorchJob's worker", pyTorchJob + twoNodes + "LOCAL_RANK=1", 5, 8, ""},
		{"TrainJob's pod", "PET_NNODES=3|PET_NODE_RANK=2|JOB_COMPLETION_INDEX=2", 2, 3, ""},
		{"elastic pod that saves alone", "PET_NNODES=1:4|CKPT_RANK=0|CKPT_WORLD_SIZE=1", 0, 1, ""},
		{"job set with torchrun's settings", jobSet + "PET_NNODES=12", 9, 12, "jobset-u-5"},
		{"job set's workers, after a leader", jobSet + "JOBSET_FIRST_RANK=1|CKPT_WORLD_SIZE=13", 10, 13, "jobset-u-5"},
		{"restarting torchrun inside srun", srun + twoNodes + "TORCHELASTIC_MAX_RESTARTS=3", 5, 8, ""},
		{"srun", srun + "JOB_COMPLETION_INDEX=0", 1, 3, "slurm-7-0-2"},
		{"requeued", srun + "SLURM_RESTART_COUNT=1", 1, 3, "slurm-7-1-2"},
		{"batch script", "SLURM_PROCID=0|SLURM_NTASKS=4|SLURM_JOB_ID=7", 0, 1, ""},
		{"indexed job", "JOB_COMPLETION_INDEX=3|CKPT_WORLD_SIZE=4", 3, 4, ""},
		{"job set", jobSet, 9, 12, "jobset-u-5"},
		{"stateful set", pod + "HOSTNAME=my-ps-11.ps.svc|CKPT_WORLD_SIZE=12", 11, 12, ""},
		{"any other pod", pod + "HOSTNAME=web-5d8-24567", 0, 1, ""},
		{"paddle trainer", trainer + srun, 1, 2, "slurm-7-0-2"},
		{"paddle server", server, 2, 3, ""},
		{"paddle server given its rank", server + "POD_IP=|CKPT_RANK=1", 1, 3, ""},
		{"paddle first stage", first, 1, 4, ""},
		{"paddle coordinator", cluster + "TRAINING_ROLE=coordinator", 0, 1, ""},
		{"paddle lone worker", "TRAINING_ROLE=TRAINER", 0, 1, ""},
		{"paddle without servers", "PADDLE_TRAINERS_NUM=4|PADDLE_TRAINER_ID=3", 3, 4, ""},
	} {
		t.Run(tc.name, func(t *testing.T) {
			r := detect(t, tc.vars)
			require.Equal(t, []int{tc.rank, tc.size}, []int{r.Rank, r.WorldSize})
			launch, err := r.Launch()
			require.Equal(t, tc.launch, launch)
			if tc.launch == "" && tc.size > 1 {
				require.ErrorContains(t, err, "CKPT_LAUNCH")
			} else {
				require.NoError(t, err)
			}
		})
	}
}

func TestOptionsOverrideEnvironment(t *testing.T) {
	opts := Options{Rank: new(0), WorldSize: 2, Launch: "new", Getenv: getenv(srun + "CKPT_RANK=junk|CKPT_WORLD_SIZE=9|CKPT_LAUNCH=old")}
	r, err := Detect(opts)
	require.NoError(t, err)
	require.Equal(t, Role{Kind: Trainer, WorldSize: 2, Launcher: "slurm", launch: "new"}, r)
}

func TestTorchrunLaunchIsSharedAndFresh(t *testing.T) {
	launch := func(dir string) string {
		id, err := detect(t, "RANK=0|WORLD_SIZE=2|LOCAL_WORLD_SIZE=2|TORCHELASTIC_ERROR_FILE=/t/"+dir+"/error.json").Launch()
		require.NoError(t, err)
		return id
	}
	id := launch("none_ab/attempt_0/0")
	require.Equal(t, id, launch("none_ab/attempt_0/1"), "another rank")
	require.NotEqual(t, id, launch("none_ab/attempt_1/0"), "a restart")
	require.NotEqual(t, id, launch("none_cd/attempt_0/0"), "another torchrun")
}

func TestHeterogeneousTrainer(t *testing.T) {
	want := Role{
		Kind: HeterTrainer, Rank: 2, WorldSize: 4, Launcher: "paddle", Endpoint: "h:1", Workers: 4, Nodes: 2,
		Servers: []string{"s:1", "s:2", "s:3"}, Trainers: []string{"a:1", "b:1"}, HeterTrainers: []string{"h:1", "h:2"},
		Pipeline: Pipeline{Stage: 2, Stages: 2, Trainers: []int{2, 2}, Previous: []string{"a:1", "b:1"}, Device: "gpu:0"},
	}
	for _, typed := range []string{
		"",
		"TRAINING_ROLE= heter_trainer\r|HETER_DEVICE_TYPE=GPU|POD_IP=H",
		"PADDLE_STAGE_TRAINERS_NUM=2,2", "PADDLE_STAGE_TRAINERS_NUM=(2, 2,)", `PADDLE_STAGE_TRAINERS_NUM="2 2"`,
		"PADDLE_PSERVERS_IP_PORT_LIST= s:1, s:2 ,s:3, ", "PADDLE_PSERVERS_IP_PORT_LIST=['s:1', 's:2', 's:3']",
		"PADDLE_PSERVERS_IP_PORT_LIST=s:1;S:2\ns:3", "FLAGS_selected_gpus=0,", "STAGE_ID=2,",
	} {
		got := detect(t, heter+typed)
		got.launchHint = ""
		require.Equal(t, want, got, typed)
	}
	require.Equal(t, "xpu:3", detect(t, heter+"HETER_DEVICE_TYPE=xpu|FLAGS_selected_xpus=3").Pipeline.Device)
	require.Equal(t, "cpu", detect(t, heter+"HETER_DEVICE_TYPE=cpu").Pipeline.Device)
	require.Equal(t, []string{"h:1", "h:2"}, detect(t, first).Pipeline.Next)
	require.Equal(t, 1, detect(t, server+"PADDLE_PSERVERS_IP_PORT_LIST=[::1]:2,[::1]:3|POD_IP=::1").Rank)
}

func TestErrorsNameTheVariable(t *testing.T) {
	for base, faults := range map[string][]string{
		"":                   {"CKPT_RANK=0", "CKPT_RANK=one", "CKPT_WORLD_SIZE=2", "CKPT_WORLD_SIZE=0", "RANK=1", "JOB_COMPLETION_INDEX=1", "TRAINING_ROLE=PSERVER"},
		"|":                  {"PMIX_RANK=1", "PMI_RANK=1", "OMPI_COMM_WORLD_SIZE=2", "PET_NNODES=1:4", "PET_NNODES=2"},
		"MPI_LOCALRANKID=1|": {"PMI_ID=1"},
		srun:                 {"SLURM_PROCID=3", "CKPT_RANK=-1", "CKPT_WORLD_SIZE=1", "CKPT_WORLD_SIZE=99999999999"},
		jobSet:               {"JOB_COMPLETIONS=", "JOB_COMPLETION_INDEX=4", "JOBSET_JOB_INDEX=3", "JOBSET_FIRST_RANK=1"},
		trainer: {
			"TRAINING_ROLE=", "TRAINING_ROLE=boss", "PADDLE_TRAINER_ID=", "PADDLE_TRAINER_ID=2", "PADDLE_TRAINERS_NUM=",
			"PADDLE_TRAINERS_NUM=3", "PADDLE_TRAINER_ENDPOINTS=a,b", "PADDLE_PORT=70000",
		},
		server: {"POD_IP=", "PADDLE_PORT=4", "PADDLE_PSERVERS_IP_PORT_LIST=,", "PADDLE_PSERVERS_IP_PORT_LIST=s:3,s:3"},
		first:  {"PADDLE_NEXT_HETER_TRAINER_IP_PORT_LIST=", "STAGE_ID=2", "PADDLE_TRAINER_ID=2"},
		heter: {
			"PADDLE_ALL_HETER_TRAINER_IP_PORT_LIST=", "PADDLE_PREVIOUS_HETER_TRAINER_IP_PORT_LIST=", "STAGE_ID=", "STAGE_ID=3", "STAGE_NUM=3",
			"HETER_DEVICE_TYPE=", "HETER_DEVICE_TYPE=tpu", "FLAGS_selected_gpus=0,1",
			"PADDLE_STAGE_TRAINERS_NUM=[1+1, 2]", "PADDLE_STAGE_TRAINERS_NUM=1,3", "PADDLE_STAGE_TRAINERS_NUM=2,3",
		},
		pod + "CKPT_WORLD_SIZE=2|": {"HOSTNAME=web-x7", "HOSTNAME=ps-2", "HOSTNAME="},
	} {
		for _, fault := range faults {
			name, _, _ := strings.Cut(fault, "=")
			_, err := Detect(Options{Getenv: getenv(base + fault)})
			require.ErrorContains(t, err, name, base+fault)
		}
	}
}
