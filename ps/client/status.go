package client

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"sync"
	"time"

	"github.com/ckpt/ckpt/ps/internal/wire"
	"github.com/ckpt/ckpt/trainstatus"
)

// A JobStatus is what a job is doing.
type JobStatus struct {
	// State is "idle" before the first session, "gathering" while a load waits for
	// trainers, "loading", "training", "saving" or "interrupted". Replicas are "following".
	State string
	// Problems says why the job is stuck, and which servers did not answer.
	Problems []string
	// Tables adds up the servers that answered, and so does UnsavedChanges.
	Tables map[string]TableStats
	// Checkpoint was last saved or loaded, and made at CheckpointTime.
	Checkpoint     Checkpoint
	CheckpointTime time.Time
	UnsavedChanges int64
	// Trainers is by rank.
	Trainers []TrainerStatus
	// WaitingFor lists the trainers that a barrier or a load has been waiting for, for Waited.
	WaitingFor []int
	Waited     time.Duration
	// Lag is that of the replica that is furthest behind. See [ps.Follower.Lag].
	Lag time.Duration
}

// A TrainerStatus is what server 0 knows of one trainer.
type TrainerStatus struct {
	// State is "absent", "running", "waiting" or "finished".
	State string
	// Status is the last that it gave, or that was loaded for it.
	Status trainstatus.Status
	// Silent is the time since its last change, barrier or message.
	Silent time.Duration
}

// Status asks every server once. It works at any time and starts no session. Only
// server 0 must answer.
func (c *Client) Status(ctx context.Context) (JobStatus, error) {
	replies, errs := make([]*wire.ServerStatus, len(c.conns)), make([]error, len(c.conns))
	var all sync.WaitGroup
	for server, conn := range c.conns {
		all.Go(func() { replies[server], errs[server] = wire.NewMemberClient(conn).Status(ctx, &wire.Empty{}) })
	}
	all.Wait()
	if errs[0] != nil {
		return JobStatus{}, fmt.Errorf("server 0: %w", wire.DecodeError(errs[0]))
	}
	job, err := c.decodeLeaderStatus(replies[0])
	for server, reply := range replies {
		if errs[server] != nil {
			job.Problems = append(job.Problems, fmt.Sprintf("server %d did not answer: %v", server, wire.DecodeError(errs[server])))
		} else if int(reply.Server) != server {
			return JobStatus{}, fmt.Errorf("server %d was called as server %d: the addresses are out of order", reply.Server, server)
		} else {
			job.add(reply, replies[0])
		}
	}
	return job, err
}

func (c *Client) decodeLeaderStatus(leader *wire.ServerStatus) (JobStatus, error) {
	job := JobStatus{State: leader.State, Tables: map[string]TableStats{}, Trainers: make([]TrainerStatus, c.job.Trainers)}
	job.Checkpoint.Number = leader.Checkpoint.GetNumber()
	if job.Checkpoint.Number > 0 {
		job.CheckpointTime = time.Unix(0, leader.CheckpointUnixNanos)
	}
	err := json.Unmarshal(leader.Checkpoint.GetStatus(), &job.Checkpoint.Status)
	for rank := range job.Trainers {
		trainer := &job.Trainers[rank]
		trainer.State = "absent"
		if rank < len(leader.Trainers) {
			known := leader.Trainers[rank]
			trainer.State, trainer.Silent = known.State, time.Duration(known.SilentNanos)
			if len(known.Status) > 0 {
				err = cmp.Or(err, json.Unmarshal(known.Status, &trainer.Status))
			}
		}
	}
	return job, err
}

func (job *JobStatus) add(server, leader *wire.ServerStatus) {
	addShares(job.Tables, server.Tables)
	job.UnsavedChanges += server.UnsavedChanges
	job.Lag = max(job.Lag, time.Duration(server.LagNanos))
	if waited := time.Duration(server.WaitedNanos); waited > 0 && job.WaitingFor == nil {
		job.Waited = waited
		for _, trainer := range server.WaitingFor {
			job.WaitingFor = append(job.WaitingFor, int(trainer))
		}
	}
	switch {
	case server.Problem != "" && len(job.Problems) == 0: // the others would repeat it
		job.Problems = append(job.Problems, server.Problem)
	case server.Session == "" && leader.State == "training":
		job.Problems = append(job.Problems, fmt.Sprintf("server %d has restarted, and no trainer has loaded since", server.Server))
	}
}
