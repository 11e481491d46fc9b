// Package trainers is what a job saves of its trainers, beside its tables.
package trainers

import (
	"fmt"

	"github.com/ckpt/ckpt/trainstatus"
)

// Part holds a Record for each trainer, in JSON. Server 0 saves it.
const Part = "trainer-statuses"

// DroppedKind is the kind of an empty part that stands for a dropped part of a trainer's
// state. The trainer starts that part afresh.
const DroppedKind = "dropped"

// A Record is where one trainer resumes.
type Record struct {
	trainstatus.Status
	Finished bool `json:"finished,omitempty"`
	// Parts names the trainer's own state. Each is stored under its StatePrefix.
	Parts []string `json:"parts,omitempty"`
}

// StatePrefix starts the names of the parts that hold a trainer's own state.
func StatePrefix(trainer int) string { return fmt.Sprintf("trainer-%05d.", trainer) }
