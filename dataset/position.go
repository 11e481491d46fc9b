package dataset

import (
	"context"
	"fmt"

	"github.com/zeebo/xxh3"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
)

// A position is where a feed stands.
type position struct {
	Seed    uint64 `json:"seed,string"`
	Pass    int    `json:"pass"`
	Example int    `json:"example"`
	// Checksum is that of the pass's lines. It counts only once Example is above 0.
	Checksum uint64 `json:"checksum,string"`
	// InCache means that a cache has the pass open, and holds all that it has trained.
	InCache bool `json:"in_cache,omitempty"`
}

func (p position) nextPass() position { return position{Seed: p.Seed, Pass: p.Pass + 1} }

// A savedPosition also has what gives the position its meaning.
type savedPosition struct {
	position
	KeepOrder bool `json:"keep_order"`
	// EarlierFiles is a checksum of the names of the passes that have ended.
	EarlierFiles uint64 `json:"earlier_files,string"`
}

func (f *Feed) earlierFiles(pass int) uint64 {
	return xxh3.HashString(fmt.Sprintf("%q", f.passes[:pass]))
}

// Capture implements checkpoint.Snapshotter.
func (f *Feed) Capture(ctx context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	saved := savedPosition{f.position, f.options.KeepOrder, f.earlierFiles(f.position.Pass)}
	if f.open != nil {
		saved.InCache = f.cacheIsInPass()
	}
	return checkpoint.JSON(&saved).Capture(ctx, req)
}

// Restore implements checkpoint.Snapshotter. Passes may have been added at the end since the
// save. Afterwards no pass is open, and BeginPass goes on from the saved position.
//
// With a Cache, load both together, or else make both anew: BeginPass refuses a cache that
// still holds passes from before the load. A checkpoint in mid-pass has to hold the cache.
//
// BeginPass also refuses to resume within files that have changed.
func (f *Feed) Restore(ctx context.Context, src *checkpoint.Source) (*checkpoint.Staged, error) {
	var saved savedPosition
	staged, err := checkpoint.JSON(&saved).Restore(ctx, src)
	if err != nil {
		return nil, err
	}
	staged.Apply()
	switch {
	case saved.Pass < 0 || saved.Example < 0 || saved.Pass+min(saved.Example, 1) > len(f.passes):
		return nil, incompatible.Errorf("it is at example %d of pass %d, and the feed has %d passes", saved.Example, saved.Pass, len(f.passes))
	case saved.EarlierFiles != f.earlierFiles(saved.Pass):
		return nil, incompatible.Errorf("it has trained %d passes of other files than the feed's first; only add passes at the end", saved.Pass)
	case saved.Example > 0 && saved.KeepOrder != f.options.KeepOrder:
		return nil, incompatible.Errorf("it was saved in mid-pass with KeepOrder %v", saved.KeepOrder)
	}
	// Nothing may be queued after the cache's Apply has emptied its queue, whichever comes first.
	if f.upcoming != nil {
		if _, err := f.upcoming.wait(ctx); err != nil && ctx.Err() != nil {
			return nil, err
		}
	}
	return &checkpoint.Staged{Apply: func() {
		f.Close()
		f.position = saved.position
	}}, nil
}
