package tensor

import (
	"context"
	"encoding/json"
	"slices"
	"sync/atomic"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/parallel"
	"github.com/ckpt/ckpt/internal/shards"
)

// shareMeta tells a loader which ranks have what it wants, without its opening their files.
// It lists a rank's shards or, if they are many, summarizes them. The list is then the
// share's Detail.
type shareMeta struct {
	Shards  []shardRecord   `json:"shards,omitempty"`
	Summary *shards.Summary `json:"summary,omitempty"`
}

type shardRecord struct {
	Name  string  `json:"name"`
	DType DType   `json:"dtype"`
	Shape []int64 `json:"shape"`
	Shard
	File     string `json:"file"`
	Position int64  `json:"position"` // of its first byte in the file
}

// describeShards sets a snapshot's Meta and Detail.
func describeShards(snapshot *checkpoint.Snapshot, files []*file, worldSize int) (err error) {
	var records []shardRecord
	for _, f := range files {
		for i, v := range f.variables {
			if v.shard != nil {
				records = append(records, shardRecord{v.name, v.dtype, v.shape, *v.shard, f.name, f.entries[i].Offset})
			}
		}
	}
	if records == nil {
		return nil
	}
	snapshot.Meta, err = json.Marshal(shareMeta{Shards: records})
	if err != nil || !shards.AreMany(len(records), worldSize) {
		return err
	}
	summary, _ := summarize(records)
	snapshot.Detail = snapshot.Meta
	snapshot.Meta, err = json.Marshal(shareMeta{Summary: &summary})
	return err
}

func summarize(records []shardRecord) (shards.Summary, []shards.Entry) {
	blocks := make([]shards.Block, len(records))
	for i, r := range records {
		blocks[i] = shards.Block{Name: r.Name, Type: string(r.DType), Whole: r.Whole, Box: shards.Box{Offset: r.Offset, Shape: r.Shape}}
	}
	return shards.Summarize(blocks)
}

// A place is where the bytes of a tensor, or of a shard, start.
type place struct {
	file     *checkpoint.StoredFile
	position int64
}

// A holder is a share that has shards.
type holder struct {
	share   *checkpoint.Share
	summary shards.Summary
	// entries are shared by all holders of one layout.
	entries []shards.Entry
	// places go with the entries. They are nil until the share's list has been read.
	places atomic.Pointer[[]place]
}

// newHolder returns nil for a share without shards, and the files that hold none.
func newHolder(share *checkpoint.Share) (h *holder, others []*checkpoint.StoredFile, err error) {
	var meta shareMeta
	if share.Kind == Kind && share.Meta != nil {
		if err := json.Unmarshal(share.Meta, &meta); err != nil {
			return nil, nil, incompatible.Errorf("list of shards: %v", err)
		}
	}
	others = slices.Clone(share.Files)
	switch {
	case meta.Summary != nil:
		return &holder{share: share, summary: *meta.Summary}, slices.DeleteFunc(others, isShardFile), nil
	case meta.Shards == nil:
		return nil, others, nil
	}
	h = &holder{share: share}
	h.summary, h.entries = summarize(meta.Shards)
	if err := h.setPlaces(meta.Shards, h.entries); err != nil {
		return nil, nil, err
	}
	listed := map[*checkpoint.StoredFile]bool{}
	for _, at := range *h.places.Load() {
		listed[at.file] = true
	}
	return h, slices.DeleteFunc(others, func(f *checkpoint.StoredFile) bool { return listed[f] }), nil
}

func (h *holder) setPlaces(records []shardRecord, entries []shards.Entry) error {
	files := map[string]*checkpoint.StoredFile{}
	for _, file := range h.share.Files {
		files[file.Name()] = file
	}
	places := make([]place, len(entries))
	for i, e := range entries {
		r := records[e.Source]
		places[i] = place{files[r.File], r.Position}
		if r.check(r.DType, r.Shape) != nil || places[i].file == nil || i > 0 && entries[i-1].Name == e.Name && entries[i-1].BoxIndex == e.BoxIndex {
			return incompatible.Errorf("rank %d's shard of tensor %q is invalid", h.share.Rank, r.Name)
		}
	}
	h.places.Store(&places)
	return nil
}

// readList fetches the share's Detail, sets the places, and returns their entries.
func (h *holder) readList(ctx context.Context) ([]shards.Entry, error) {
	detail, err := h.share.ReadDetail(ctx)
	if err != nil {
		return nil, err
	}
	var list shareMeta
	if err := json.Unmarshal(detail, &list); err != nil {
		return nil, incompatible.Errorf("rank %d's list of shards: %v", h.share.Rank, err)
	}
	summary, entries := summarize(list.Shards)
	if !summary.Equal(h.summary) {
		return nil, incompatible.Errorf("rank %d's list of shards does not fit its summary", h.share.Rank)
	}
	return entries, h.setPlaces(list.Shards, entries)
}

func (h *holder) readPlaces(ctx context.Context) (err error) {
	if h.places.Load() == nil {
		_, err = h.readList(ctx)
	}
	return err
}

// placeOf takes a box that the holder has of that tensor.
func (h *holder) placeOf(name string, box shards.Box) place {
	i := shards.Search(h.entries, name)
	for !h.summary.Boxes[h.entries[i].BoxIndex].Equal(box) {
		i++
	}
	return (*h.places.Load())[i]
}

// joinShards returns the tensors that the holders have shards of. It reads the list of
// one holder for each layout.
func joinShards(ctx context.Context, holders []*holder) ([]*Stored, error) {
	firstOfLayout := map[string]*holder{}
	var unlisted []*holder
	summaries := make([]shards.Holder, len(holders))
	for i, h := range holders {
		summaries[i] = shards.Holder{Rank: h.share.Rank, Summary: h.summary}
		if firstOfLayout[h.summary.Layout] == nil {
			firstOfLayout[h.summary.Layout] = h
			if h.entries == nil {
				unlisted = append(unlisted, h)
			}
		}
	}
	err := parallel.Each(ctx, parallelFiles, len(unlisted), func(ctx context.Context, i int) (err error) {
		unlisted[i].entries, err = unlisted[i].readList(ctx)
		return err
	})
	if err != nil {
		return nil, err
	}
	layouts := map[string][]shards.Entry{}
	for _, h := range holders {
		h.entries = firstOfLayout[h.summary.Layout].entries
		layouts[h.summary.Layout] = h.entries
	}
	arrays, err := shards.Join(summaries, layouts)
	if err != nil {
		return nil, incompatible.Errorf("%w", err)
	}
	tensors := make([]*Stored, len(arrays))
	for i, a := range arrays {
		tensors[i] = &Stored{Name: a.Name, DType: DType(a.Type), Shape: a.Whole, cut: a.Cut, holders: holders}
	}
	return tensors, nil
}
