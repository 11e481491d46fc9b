// Package role tells a process its place in a training job: its rank, the
// number of ranks, and the launch ID that the ranks share.
//
// Each of the three comes from the first of these that gives it:
//
//  1. [Options], usually set by flags.
//  2. CKPT_RANK, CKPT_WORLD_SIZE and CKPT_LAUNCH.
//  3. The innermost launcher: Paddle's, torchrun, mpirun, Slurm's srun, or
//     Kubernetes (Kubeflow, Indexed Job, JobSet, StatefulSet), tried in that order.
//
// With none of them the process is rank 0 of 1. Paddle's variables also assign
// server and heterogeneous roles. An empty variable counts as unset.
package role

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"
)

// A Kind is the work a process does.
type Kind string

// The kinds, spelled as in Paddle's TRAINING_ROLE.
const (
	Trainer      Kind = "TRAINER"
	Server       Kind = "PSERVER"
	HeterTrainer Kind = "HETER_TRAINER"
	Coordinator  Kind = "COORDINATOR"
)

// A Role is one process's place in a job.
type Role struct {
	Kind Kind
	// Rank is from 0 to WorldSize-1. Servers are ranked among servers.
	// Heterogeneous trainers are ranked after the ordinary ones, in one world.
	Rank, WorldSize int
	// Launcher is "paddle", "torchrun", "mpi", "slurm", "kubeflow", "kubernetes" or empty.
	Launcher string

	// Only Paddle's variables set the fields below. An endpoint is host:port.

	// Endpoint is this process's own.
	Endpoint string
	// Servers, Trainers and HeterTrainers list endpoints in rank order.
	Servers, Trainers, HeterTrainers []string
	// Workers counts the ordinary and heterogeneous trainers, whatever the Kind.
	Workers int
	// Nodes counts the distinct hosts in Trainers.
	Nodes int
	// Pipeline is zero unless the job has heterogeneous trainers.
	Pipeline Pipeline

	launch     string
	launchHint string // how to get a launch ID, when the launcher gives none
}

// A Pipeline places a trainer among the stages of a heterogeneous job.
type Pipeline struct {
	// Stage is from 1 to Stages.
	Stage, Stages int
	// Trainers counts the trainers of each stage. It may be nil.
	Trainers []int
	// Previous and Next are the endpoints of the neighbouring stages.
	Previous, Next []string
	// Device is a heterogeneous trainer's device: "cpu", "gpu:N" or "xpu:N".
	Device string
}

// Launch returns an ID that is the same on all ranks and new after every
// restart. If the launcher provides none, the error says how to supply one.
// A lone process needs none, and may get "" without an error.
func (r Role) Launch() (string, error) {
	if r.launch != "" || r.WorldSize <= 1 {
		return r.launch, nil
	}
	msg := fmt.Sprintf("%d ranks need a launch ID: set CKPT_LAUNCH to a value that is the same on all ranks and new on every restart", r.WorldSize)
	if r.launchHint != "" {
		msg += " (" + r.launchHint + ")"
	}
	return "", errors.New("role: " + msg)
}

// Options override the environment. The zero value overrides nothing.
type Options struct {
	Rank      *int
	WorldSize int
	Launch    string
	// Getenv replaces os.Getenv.
	Getenv func(name string) string
}

// Detect works out this process's role. A malformed, missing or contradictory
// value is an error that names the variable.
//
// A rank without a world size, or the reverse, is an error, and so is a range in PET_NNODES.
// Under torchrun the launch ID includes the world size and MASTER_PORT, so it changes when a
// node joins.
//
// In Paddle's variables, letter case, spaces, quotes, brackets and a trailing comma make no
// difference. Without a list of servers the process is a lone trainer, unless
// PADDLE_TRAINERS_NUM is above 1.
func Detect(opts Options) (Role, error) {
	e := &env{getenv: opts.Getenv}
	if e.getenv == nil {
		e.getenv = os.Getenv
	}
	var given placement
	if opts.Rank != nil {
		given.rank = number{*opts.Rank, "--rank"}
	} else {
		given.rank = e.number("CKPT_RANK")
	}
	if opts.WorldSize != 0 {
		given.size = number{opts.WorldSize, "--world-size"}
	} else {
		given.size = e.number("CKPT_WORLD_SIZE")
	}

	found := innermostLauncher(e, given)
	role := found.role
	role.Kind = cmp.Or(role.Kind, Trainer)
	role.launch = cmp.Or(strings.TrimSpace(opts.Launch), e.text("CKPT_LAUNCH"), role.launch)
	role.Rank, role.WorldSize = place(e, cmp.Or(given.rank, found.rank), cmp.Or(given.size, found.size))
	if e.err != nil {
		return Role{}, fmt.Errorf("role: %w", e.err)
	}
	return role, nil
}

// place checks that rank and size agree. It guesses neither, because several
// processes that each took themselves for rank 0 would fence one another.
func place(e *env, rank, size number) (int, int) {
	switch {
	case !size.isSet() && rank.isSet():
		e.failf("%v needs the number of ranks: set CKPT_WORLD_SIZE", rank)
	case !size.isSet():
		return 0, 1
	case size.value < 1:
		e.failf("%v: there must be at least one rank", size)
	case !rank.isSet() && size.value > 1:
		e.failf("%v needs this process's rank: set CKPT_RANK", size)
	case rank.value < 0 || rank.value >= size.value:
		e.failf("%v contradicts %v: ranks run from 0 to %d", rank, size, size.value-1)
	}
	return rank.value, size.value
}
