package role

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"path"
	"strings"
)

// A placement is what one launcher says about this process.
type placement struct {
	rank, size number
	role       Role
}

// innermostLauncher asks only one launcher, because they nest: torchrun's
// workers inherit the rank that Slurm gave to torchrun itself.
func innermostLauncher(e *env, given placement) placement {
	switch {
	case underPaddle(e):
		return paddle(e, given)
	case e.has("RANK") && inKubeflowPod(e):
		return kubeflow(e, given)
	case e.has("RANK") || e.has("WORLD_SIZE") && !inKubeflowPod(e):
		return torchrun(e)
	case underMPIRun(e): // which may have started its daemons with srun
		return mpi(e)
	case underSrun(e):
		return slurm(e)
	case e.has("PMIX_RANK"):
		return placement{rank: e.number("PMIX_RANK"), role: Role{Launcher: "mpi"}}
	case inKubeflowPod(e) && !e.has("JOB_COMPLETIONS"):
		return kubeflow(e, given)
	case e.has("JOB_COMPLETION_INDEX"):
		return indexedJob(e)
	case e.has("KUBERNETES_SERVICE_HOST") && given.size.value > 1 && !given.rank.isSet():
		// Only when ranks are expected: any pod's name may end in digits.
		return statefulSet(e)
	}
	return placement{}
}

func torchrun(e *env) placement {
	p := placement{rank: e.number("RANK"), size: e.number("WORLD_SIZE"), role: Role{Launcher: "torchrun"}}
	errorFile, scheduled := e.text("TORCHELASTIC_ERROR_FILE"), schedulerLaunch(e)
	oneNode := e.number("LOCAL_WORLD_SIZE").value == p.size.value
	// A change of membership starts all workers again, and counts as no restart.
	members := fmt.Sprintf("%d-%s", p.size.value, cmp.Or(e.text("MASTER_PORT"), "0"))
	switch {
	case oneNode && strings.Contains(errorFile, "/attempt_"):
		// TORCHELASTIC_RUN_ID is "none" or whatever the user typed, so it repeats.
		// This path does not: RANDOM/attempt_N/LOCAL_RANK/error.json.
		attempt := sha256.Sum256([]byte(path.Dir(path.Dir(errorFile)) + members))
		p.role.launch = fmt.Sprintf("torchrun-%x", attempt[:8])
	case scheduled != "" && e.number("TORCHELASTIC_MAX_RESTARTS").value == 0:
		p.role.launch = scheduled + "-" + members
	}
	p.role.launchHint = "torchrun has no such value across nodes: each node counts its own restarts"
	return p
}

// inKubeflowPod is true in a pod that has torchrun's settings, outside torchrun's workers.
func inKubeflowPod(e *env) bool { return e.has("PET_NNODES") && !e.has("LOCAL_RANK") }

// kubeflow counts pods. A PyTorchJob's RANK does too, but its WORLD_SIZE counts the
// workers that torchrun has yet to start.
func kubeflow(e *env, given placement) placement {
	p := placement{rank: cmp.Or(e.number("PET_NODE_RANK"), e.number("RANK")), role: Role{
		Launcher:   "kubeflow",
		launch:     schedulerLaunch(e),
		launchHint: "Kubeflow has no such value: its pods restart one by one",
	}}
	least, most, isRange := strings.Cut(e.text("PET_NNODES"), ":")
	if isRange && least != most && !given.size.isSet() {
		e.failf("PET_NNODES=%s:%s: the pods of an elastic job have no fixed ranks; save from torchrun's workers", least, most)
	}
	p.size = number{e.parseNumber("PET_NNODES", least), "PET_NNODES"}
	return p
}

// underMPIRun is false where srun itself sets the PMI variables, as with --mpi=pmi2.
func underMPIRun(e *env) bool {
	isHydra := e.has("MPI_LOCALRANKID") || !underSrun(e) && (e.has("PMI_RANK") || e.has("PMI_SIZE"))
	return isHydra || e.has("OMPI_COMM_WORLD_RANK") || e.has("OMPI_COMM_WORLD_SIZE")
}

// mpi covers Open MPI, and Hydra, which starts MPICH and Intel MPI. The scheduler's launch
// ID will not do, since ranks on mpirun's own node may be outside Slurm's step.
func mpi(e *env) placement {
	p := placement{
		rank: cmp.Or(e.number("OMPI_COMM_WORLD_RANK"), e.number("PMI_RANK"), e.number("PMI_ID")),
		size: cmp.Or(e.number("OMPI_COMM_WORLD_SIZE"), e.number("PMI_SIZE")),
		role: Role{Launcher: "mpi", launchHint: "as in: mpirun env CKPT_LAUNCH=$(date +%s%N) PROGRAM"},
	}
	// PMIX_NAMESPACE is made of a host name and a process ID, which repeat in containers.
	if id := e.text("I_MPI_HYDRA_UUID"); id != "" {
		p.role.launch = "mpi-" + id
	}
	return p
}

// underSrun is false in a batch script itself, which has SLURM_PROCID and
// SLURM_NTASKS but is a single process.
func underSrun(e *env) bool { return e.has("SLURM_STEP_NUM_TASKS") }

func slurm(e *env) placement {
	return placement{
		rank: e.number("SLURM_PROCID"),
		size: e.number("SLURM_STEP_NUM_TASKS"),
		role: Role{Launcher: "slurm", launch: schedulerLaunch(e)},
	}
}

// indexedJob also covers a JobSet, whose Jobs are indexed. Kubernetes sets only
// JOB_COMPLETION_INDEX; the pod's template passes the rest.
func indexedJob(e *env) placement {
	p := placement{rank: e.number("JOB_COMPLETION_INDEX"), size: e.number("JOB_COMPLETIONS"), role: Role{
		Launcher:   "kubernetes",
		launch:     schedulerLaunch(e),
		launchHint: "with backoffLimit 0, the pod label batch.kubernetes.io/controller-uid is one",
	}}
	if !e.has("JOBSET_JOB_INDEX") {
		return p
	}
	e.require("JOBSET_JOB_INDEX", "JOBSET_REPLICAS", "JOB_COMPLETIONS")
	index, pods := place(e, p.rank, p.size)
	job, jobs := place(e, e.number("JOBSET_JOB_INDEX"), e.number("JOBSET_REPLICAS"))
	p.rank = number{job*pods + index, "JOBSET_JOB_INDEX*JOB_COMPLETIONS+JOB_COMPLETION_INDEX"}
	p.size = number{jobs * pods, "JOBSET_REPLICAS*JOB_COMPLETIONS"}
	// A pod cannot see how large the Jobs of other replicatedJobs are.
	if first := e.number("JOBSET_FIRST_RANK"); first.isSet() {
		p.rank, p.size = number{first.value + p.rank.value, "JOBSET_FIRST_RANK+" + p.rank.source}, number{}
	}
	return p
}

func statefulSet(e *env) placement {
	host, _, _ := strings.Cut(e.text("HOSTNAME"), ".")
	ordinal := host[strings.LastIndex(host, "-")+1:]
	if ordinal == "" || strings.Trim(ordinal, "0123456789") != "" {
		e.failf("HOSTNAME=%q does not end in a StatefulSet ordinal: set CKPT_RANK", host)
	}
	return placement{
		rank: number{e.parseNumber("HOSTNAME", ordinal), "the ordinal in HOSTNAME"},
		role: Role{Launcher: "kubernetes", launchHint: "a StatefulSet has no such value: its pods restart one by one"},
	}
}

// schedulerLaunch identifies this start of a Slurm step or a JobSet, or is "".
func schedulerLaunch(e *env) string {
	switch {
	case underSrun(e) && e.has("SLURM_JOB_ID") && e.has("SLURM_STEP_ID"):
		// A requeued job keeps its ID, and may number its steps from 0 again.
		restarts := cmp.Or(e.text("SLURM_RESTART_COUNT"), "0")
		return fmt.Sprintf("slurm-%s-%s-%s", e.text("SLURM_JOB_ID"), restarts, e.text("SLURM_STEP_ID"))
	case e.has("JOBSET_UID") && e.has("JOBSET_RESTART_ATTEMPT"):
		return fmt.Sprintf("jobset-%s-%s", e.text("JOBSET_UID"), e.text("JOBSET_RESTART_ATTEMPT"))
	}
	return ""
}
