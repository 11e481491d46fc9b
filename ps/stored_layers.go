package ps

import (
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/ps/internal/rowstore"
)

// A layer is one server's full snapshot or delta of a sparse table.
type layer struct {
	sparseMeta
	rows    []*checkpoint.StoredFile
	deleted *checkpoint.StoredFile
}

func openLayer(share *checkpoint.Share) (*layer, error) {
	l := new(layer)
	if _, err := decodeMeta(share, &l.sparseMeta); err != nil {
		return nil, err
	}
	l.Config = l.Config.WithDefaults()
	if l.Deleted == nil {
		l.Deleted = make([]int64, rowstore.Shards)
	}
	if err := l.check(); err != nil {
		return nil, incompatible.Errorf("table of rank %d: %w", share.Rank, err)
	}
	for i := range l.Files {
		from, to := l.segmentsOf(i)
		file, err := sizedFile(share, rowsFile(i), sum(l.Records[from:to]), l.recordBytes())
		if err != nil {
			return nil, err
		}
		l.rows = append(l.rows, file)
	}
	var err error
	l.deleted, err = sizedFile(share, deletedFile, sum(l.Deleted), keyBytes)
	if err != nil {
		return nil, err
	}
	return l, nil
}

// openChain returns a share's full snapshot followed by its deltas.
func openChain(share *checkpoint.Share) ([]*layer, error) {
	var chain []*layer
	for s := share; s != nil; s = s.Base {
		l, err := openLayer(s)
		if err != nil {
			return nil, err
		}
		chain = append(chain, l)
	}
	slices.Reverse(chain)
	var parent string
	var records int64
	for _, l := range chain {
		if l.Parent != parent || l.Place != chain[0].Place || l.RowWidth != chain[0].RowWidth {
			return nil, fmt.Errorf("%w: a delta of rank %d does not build on the snapshot before it", checkpoint.ErrCorrupt, share.Rank)
		}
		parent, records = l.ID, records+sum(l.Records)
		if l.Rows < 0 || l.Rows > records {
			return nil, incompatible.Errorf("table of rank %d: %d rows in %d records", share.Rank, l.Rows, records)
		}
	}
	return chain, nil
}
