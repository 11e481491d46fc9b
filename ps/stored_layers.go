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
	share   *checkpoint.Share
	rows    []*checkpoint.StoredFile
	deleted *checkpoint.StoredFile
}

func openLayer(share *checkpoint.Share, meta []byte, filePrefix string) (*layer, error) {
	l := &layer{share: share}
	if _, err := decodeMetaFrom(share, meta, &l.sparseMeta); err != nil {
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
		file, err := sizedFile(share, filePrefix+rowsFile(i), sum(l.Records[from:to]), l.recordBytes())
		if err != nil {
			return nil, err
		}
		l.rows = append(l.rows, file)
	}
	var err error
	l.deleted, err = sizedFile(share, filePrefix+deletedFile, sum(l.Deleted), keyBytes)
	if err != nil {
		return nil, err
	}
	return l, nil
}

// openChain returns a share's full snapshot followed by its deltas.
func openChain(share *checkpoint.Share) ([]*layer, error) {
	var chain []*layer
	for s := share; s != nil; s = s.Base {
		l, err := openLayer(s, s.Meta, "")
		if err != nil {
			return nil, err
		}
		chain = append(chain, l)
	}
	slices.Reverse(chain)
	return chain, checkChain(chain)
}

func checkChain(chain []*layer) error {
	var parent string
	var records int64
	for _, l := range chain {
		if l.Parent != parent || l.Place != chain[0].Place || l.RowWidth != chain[0].RowWidth {
			return fmt.Errorf("%w: a delta of rank %d does not build on the snapshot before it", checkpoint.ErrCorrupt, l.share.Rank)
		}
		parent, records = l.ID, records+sum(l.Records)
		if l.Rows < 0 || l.Rows > records {
			return incompatible.Errorf("table of rank %d: %d rows in %d records", l.share.Rank, l.Rows, records)
		}
	}
	return nil
}
