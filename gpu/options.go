package gpu

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/ps"
)

// Options configure a Cache. The zero value trains one slot on the host with
// the table's settings.
type Options struct {
	// Slots lists the model's sparse inputs, in the order that batches use.
	Slots []Slot

	// Settings replace those of the table, which the cache otherwise trains by. They
	// have Paddle's names:
	//
	//	nonclk_coeff, clk_coeff   the score's coefficients
	//	mf_create_thresholds      the score at which a row gets its embedding
	//	learning_rate, initial_g2sum, min_bound, max_bound
	//	                          the scalar weight's rule; with mf_ before them, the embedding's
	//	mf_initial_range          the range of a new embedding
	//	initial_range             accepted and, as in Paddle, unused
	Settings map[string]float32

	// Backend holds and trains the rows. The default is Host{}.
	Backend Backend

	// QueueDepth is how many passes may wait before QueuePass blocks. The
	// default is 3.
	QueueDepth int

	// Prefetch reads the next queued pass's rows while this one trains, and carries over
	// those that both share. That takes main memory for one more pass, and changes no
	// result: if anyone else changes the table meanwhile, the rows are fetched afresh.
	//
	// If the next pass is over twice as large, it only brings rows from the servers' disks.
	Prefetch bool

	// Exchange joins this cache to those of the job's other workers, which then train one model in
	// lock step. Each holds a share of every pass: the keys for which [ps.ServerOf] gives its
	// number. All must have the same Slots and Settings, and call BeginPass, the pulls, the pushes
	// and EndPass in the same order. The caller closes the Exchange.
	Exchange Exchange

	// Worker and Workers number this cache among those of a job, so that each
	// loads its own share of a checkpoint. The defaults are the Saver's rank and
	// world size; set them if ranks can shift, as when servers are added. In a group they
	// come from the Exchange.
	Worker, Workers int
}

// A Slot is one sparse input. Each of its keys pulls and pushes 3+Dim floats.
type Slot struct {
	// ID is recorded in the rows that the slot trains. It lies within ±2²⁴.
	ID int
	// Dim is the length of the embedding: at most the table's, and by default
	// equal to it.
	Dim int
}

// engineConfig checks the options against the table that they are for.
func (o Options) engineConfig(table ps.SparseConfig) (engine.Config, error) {
	switch {
	case table.Mode == ps.Geo:
		return engine.Config{}, errors.New("a geo table cannot be cached")
	case table.Weight.Kind != ps.AdaGradRule || table.Embedding.Kind != ps.AdaGradRule:
		return engine.Config{}, fmt.Errorf("the cache trains with %s, but the table's rows hold state for %s and %s",
			ps.AdaGradRule, table.Weight.Kind, table.Embedding.Kind)
	case table.AdmitAfter > 0:
		return engine.Config{}, errors.New("a table with admit_after cannot be cached, as a pass creates all its rows")
	case o.QueueDepth < 0:
		return engine.Config{}, fmt.Errorf("QueueDepth %d is negative", o.QueueDepth)
	case o.Worker < 0 || o.Workers < 0 || o.Worker >= max(o.Workers, 1):
		return engine.Config{}, fmt.Errorf("there is no Worker %d among %d Workers", o.Worker, o.Workers)
	}
	slots, err := checkSlots(o.Slots, table.Dim)
	if err != nil {
		return engine.Config{}, err
	}
	rule, err := applySettings(table.RowFormat().CTR, o.Settings)
	return engine.Config{Rule: rule, Slots: slots}, err
}

func checkSlots(slots []Slot, tableDim int) ([]engine.Slot, error) {
	if len(slots) > engine.MaxSlots {
		return nil, fmt.Errorf("%d slots are more than the limit of %d", len(slots), engine.MaxSlots)
	}
	if len(slots) == 0 {
		slots = []Slot{{}}
	}
	checked := make([]engine.Slot, len(slots))
	for i, slot := range slots {
		if slot.Dim < 0 || slot.Dim > tableDim {
			return nil, fmt.Errorf("slot %d has Dim %d, but the table's embeddings hold %d values", slot.ID, slot.Dim, tableDim)
		}
		if slot.ID < -1<<24 || slot.ID > 1<<24 {
			return nil, fmt.Errorf("slot ID %d is beyond ±%d, the most that a row can record", slot.ID, 1<<24)
		}
		checked[i] = engine.Slot{ID: slot.ID, Dim: cmp.Or(slot.Dim, tableDim)}
	}
	return checked, nil
}
