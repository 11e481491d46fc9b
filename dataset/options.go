package dataset

import (
	"context"
	"errors"
	"fmt"
	"strings"
)

// Options configure a [Feed].
type Options struct {
	// Sparse names the slots that hold any number of uint64 keys. Dense has those that hold
	// floats, such as the label. A file's other slots are passed over.
	Sparse []string
	Dense  []Dense

	// BatchSize is the examples in a batch, over all workers.
	BatchSize int
	// Seed decides the order within each pass, unless KeepOrder is set. A checkpoint's
	// replaces it.
	Seed      uint64
	KeepOrder bool
	// Worker and Workers share out each batch among feeds that read the same files.
	Worker, Workers int

	// Cache, if set, has its passes queued, begun and ended by the feed.
	Cache Cache
}

// A Dense is a slot that has the same number of floats in every example.
type Dense struct {
	Name  string
	Width int
}

// A Cache is an embedding cache, such as that of package gpu.
type Cache interface {
	QueuePass(ctx context.Context, keys ...[]uint64) error
	BeginPass(ctx context.Context) error
	EndPass(ctx context.Context) error
	InPass() bool
	Queued() int
}

// slotNames lists the sparse slots, and then the dense ones.
func (o Options) slotNames() []string {
	names := append([]string(nil), o.Sparse...)
	for _, slot := range o.Dense {
		names = append(names, slot.Name)
	}
	return names
}

func (o Options) validate() error {
	switch {
	case len(o.slotNames()) == 0:
		return errors.New("no slots are named")
	case o.BatchSize < 1:
		return fmt.Errorf("BatchSize is %d, want at least 1", o.BatchSize)
	case o.Worker < 0 || o.Workers < 0 || o.Worker >= max(o.Workers, 1):
		return fmt.Errorf("there is no Worker %d among %d Workers", o.Worker, o.Workers)
	}
	for _, slot := range o.Dense {
		if slot.Width < 1 {
			return fmt.Errorf("slot %q has Width %d, want at least 1", slot.Name, slot.Width)
		}
	}
	seen := map[string]bool{}
	for _, name := range o.slotNames() {
		if name == "" || strings.ContainsFunc(name, isSeparator) || seen[strings.ToLower(name)] {
			return fmt.Errorf("slot name %q is empty, holds a separator or is given twice", name)
		}
		seen[strings.ToLower(name)] = true
	}
	return nil
}
