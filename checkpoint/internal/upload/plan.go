package upload

import (
	"math"
	"slices"

	"github.com/ckpt/ckpt/health"
)

// A waitingSave is a cached save that the store lacks, as one rank offers it.
type waitingSave struct {
	Number, Step int64
	// Ancestors are the checkpoints that this rank's shares read from.
	Ancestors []int64 `json:",omitempty"`
	// Health is that of this rank's shares.
	Health health.Report `json:",omitzero"`
	// Stalled means that an upload has failed while it waited.
	Stalled bool `json:",omitempty"`
	// Urgent means that the job stops, so that there may be time for only one upload.
	Urgent bool `json:",omitempty"`
}

// A plan is what the ranks do next.
type plan struct {
	// Number is the save to upload, or 0 if the ranks have none in common.
	Number int64
	// GiveUpBelow is the lowest number that can still be uploaded.
	GiveUpBelow int64
}

// planUpload picks from the ranks' queues, which are in order and not empty. Saves go
// in order while all is well. After a failure, and when the job stops, the newest matters
// most, so the saves that it does not need are passed over.
func planUpload(queues [][]waitingSave) plan {
	common := commonSaves(queues)
	if len(common) == 0 {
		// Every rank has got as far as this, so what one of them lacks it never will have.
		reached := int64(math.MaxInt64)
		for _, queue := range queues {
			reached = min(reached, queue[len(queue)-1].Number)
		}
		return plan{GiveUpBelow: reached + 1}
	}
	next := common[0].Number
	if common[0].Stalled || common[len(common)-1].Urgent {
		next = neededByNewest(common, 1)[0]
	}
	return plan{Number: next, GiveUpBelow: next}
}

// commonSaves returns the saves that every rank has for the same step, with the ancestors
// of all ranks.
func commonSaves(queues [][]waitingSave) (common []waitingSave) {
	for _, save := range queues[0] {
		merged, holders := waitingSave{Number: save.Number, Step: save.Step}, 0
		for _, queue := range queues {
			i := slices.IndexFunc(queue, func(w waitingSave) bool { return w.Number == save.Number && w.Step == save.Step })
			if i >= 0 {
				holders++
				merged.Stalled = merged.Stalled || queue[i].Stalled
				merged.Urgent = merged.Urgent || queue[i].Urgent
				merged.Health = health.Join(merged.Health, queue[i].Health)
				merged.Ancestors = append(merged.Ancestors, queue[i].Ancestors...)
			}
		}
		if holders == len(queues) {
			common = append(common, merged)
		}
	}
	return common
}

// neededByNewest returns, in order, the numbers of the newest count saves of queue, of those
// that are the way back from a worse one, and of the others in it that all these build on.
func neededByNewest(queue []waitingSave, count int) (needed []int64) {
	ancestors := map[int64]bool{}
	for i, save := range slices.Backward(queue) {
		if i < len(queue)-count && !ancestors[save.Number] && !save.Health.IsWayBackFrom(queue[i+1].Health) {
			continue
		}
		needed = append(needed, save.Number)
		for _, n := range save.Ancestors {
			ancestors[n] = true
		}
	}
	slices.Reverse(needed)
	return needed
}
