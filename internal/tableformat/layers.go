package tableformat

import (
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/rowstore"
)

// A Layer is one server's full snapshot or delta of a sparse table.
type Layer struct {
	SparseMeta
	share   *checkpoint.Share
	rows    []*checkpoint.StoredFile
	deleted *checkpoint.StoredFile
}

func openLayer(share *checkpoint.Share, meta []byte, filePrefix string) (*Layer, error) {
	l := &Layer{share: share}
	if _, err := decodeMeta(share, meta, &l.SparseMeta); err != nil {
		return nil, err
	}
	if l.Deleted == nil {
		l.Deleted = make([]int64, rowstore.Shards)
	}
	if err := l.check(); err != nil {
		return nil, incompatible.Errorf("table of rank %d: %w", share.Rank, err)
	}
	for i := range l.Files {
		from, to := l.segmentsOf(i)
		file, err := sizedFile(share, filePrefix+rowsFile(i), Sum(l.Records[from:to]), l.RecordBytes())
		if err != nil {
			return nil, err
		}
		l.rows = append(l.rows, file)
	}
	var err error
	l.deleted, err = sizedFile(share, filePrefix+deletedFile, Sum(l.Deleted), keyBytes)
	if err != nil {
		return nil, err
	}
	return l, nil
}

// OpenChains returns, for each server that saved a sparse table, its full snapshot followed
// by its deltas. It reads no file.
func OpenChains(src *checkpoint.Source) ([][]*Layer, error) {
	shares, err := byServer(src.Shares)
	if err != nil {
		return nil, err
	}
	chains := make([][]*Layer, len(shares))
	for i, share := range shares {
		if chains[i], err = openChain(share); err != nil {
			return nil, err
		}
	}
	return chains, nil
}

func openChain(share *checkpoint.Share) ([]*Layer, error) {
	var chain []*Layer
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

// OpenWaiting returns the chain of the counts for admission that a table's chain holds, or
// nil if it holds none.
func OpenWaiting(chain []*Layer) (waiting []*Layer, _ error) {
	for _, outer := range slices.Backward(chain) {
		if outer.Waiting == nil {
			break
		}
		l, err := openLayer(outer.share, outer.Waiting, WaitingFilePrefix)
		if err != nil {
			return nil, err
		}
		waiting = slices.Insert(waiting, 0, l)
		if l.Parent == "" {
			break
		}
	}
	return waiting, checkChain(waiting)
}

func checkChain(chain []*Layer) error {
	var parent string
	var records int64
	for _, l := range chain {
		if l.Parent != parent || l.Place != chain[0].Place || l.RowWidth != chain[0].RowWidth {
			return fmt.Errorf("%w: a delta of rank %d does not build on the snapshot before it", checkpoint.ErrCorrupt, l.share.Rank)
		}
		parent, records = l.ID, records+Sum(l.Records)
		if l.Rows < 0 || l.Rows > records {
			return incompatible.Errorf("table of rank %d: %d rows in %d records", l.share.Rank, l.Rows, records)
		}
	}
	return nil
}
