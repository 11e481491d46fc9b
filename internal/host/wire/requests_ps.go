package wire

import (
	"github.com/ckpt/ckpt/internal/host/target"
	"github.com/ckpt/ckpt/trainstatus"
)

// Dial makes the connection one trainer of a job's parameter servers.
type Dial struct {
	Job     target.Job `json:"job"`
	Trainer int        `json:"trainer"`
	Timeout Seconds    `json:"timeout"`
}

// Each of these is the method of client.Client with that name. It may get a Phase first, in
// which the trainer hands over its own state, or loads it.
type (
	// Track says whether the trainer has a state of its own.
	Track struct {
		Stateful bool `json:"stateful"`
	}
	// LoadJob gets Found, with a Resumed. Number 0 is the newest.
	LoadJob struct {
		Number int64 `json:"number"`
	}
	// Rejoin is like LoadJob.
	Rejoin struct{}
	// EndStep waits for the other trainers.
	EndStep struct {
		Status trainstatus.Status `json:"status"`
	}
	// Report waits for no trainer.
	Report EndStep
	// Finish leaves the job.
	Finish EndStep
	// SaveJob gets the checkpoint's number, unless it is in the background.
	SaveJob struct {
		Status     trainstatus.Status `json:"status"`
		Background bool               `json:"background"`
	}
)

// Barrier waits for the other trainers.
type Barrier struct{}

// Export gets the export's number.
type Export struct {
	Tables []string `json:"tables"`
	Delta  bool     `json:"delta"`
}

// DescribeTable gets a TableShape.
type DescribeTable struct {
	Table string `json:"table"`
	Dense bool   `json:"dense"`
}

// Pull finds so many keys at the start of the buffer, and puts their values after them.
type Pull struct {
	Table string `json:"table"`
	Dense bool   `json:"dense"`
	Keys  int    `json:"keys"`
}

// Push is laid out like Pull.
type Push Pull

// EndDay gets the number of rows deleted, or nothing if that day has been ended.
type EndDay struct {
	Table string `json:"table"`
	Date  string `json:"date"`
}
