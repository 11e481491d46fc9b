package format

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/trainstatus"
)

const (
	// Version is the format that every release reads. It is written wherever it will do.
	Version = 1
	// NewestVersion is the newest format that this program reads.
	NewestVersion = 3
	// MaxWorldSize is the most ranks that can save one checkpoint.
	MaxWorldSize = 1 << 20
	// DirKind is the kind of a share that holds a folder.
	DirKind = "directory"
)

// A Manifest is the commit record of a checkpoint. One that lists a single rank's
// shares is that rank's receipt.
type Manifest struct {
	Version   int                `json:"version"`
	Number    int64              `json:"number"`
	UUID      string             `json:"uuid"`
	Writer    string             `json:"writer"`
	Time      time.Time          `json:"time"`
	Status    trainstatus.Status `json:"status"`
	WorldSize int                `json:"world_size"`
	Timing    Timing             `json:"timing,omitzero"`
	Origin    Origin             `json:"origin,omitzero"`
	Health    health.Report      `json:"health,omitzero"`
	// RollbackTo makes the manifest a rollback to that number, and no checkpoint.
	RollbackTo int64 `json:"rollback_to,omitempty"`
	// Ancestors are the checkpoints that shares refer to. All references are by
	// UUID, so only this list changes when a copy is numbered anew.
	Ancestors []Ancestor `json:"ancestors,omitempty"`
	Shares    []Share    `json:"shares"`
}

// Timing says how long a save took on its slowest rank.
type Timing struct {
	// Save ends when the files are written, to the store or the cache.
	Save time.Duration `json:"save_ns"`
	// Stall is how much of that held up training.
	Stall time.Duration `json:"stall_ns"`
}

// An Origin is the checkpoint that another was copied from.
type Origin struct {
	Root   string `json:"root"`
	Number int64  `json:"number"`
}

// An Ancestor is an older checkpoint that another reads from.
type Ancestor struct {
	Number int64  `json:"number"`
	UUID   string `json:"uuid"`
}

// A Share is what one rank saved of one part.
type Share struct {
	Part   string          `json:"part"`
	Rank   int             `json:"rank"`
	Kind   string          `json:"kind"`
	Meta   json.RawMessage `json:"meta,omitempty"`
	Base   string          `json:"base,omitempty"` // of a delta
	Shared string          `json:"shared,omitempty"`
	Files  []File          `json:"files"`
	// Detail is the share's detail file, if it has one.
	Detail *File `json:"detail,omitempty"`
	// Blocks, or a Summary of them, are only in receipts, for Merge to check.
	Blocks  []Block       `json:"blocks,omitempty"`
	Summary *BlockSummary `json:"summary,omitempty"`
}

// Objects returns all that the share stores: its files, and its detail file.
func (s *Share) Objects() []*File {
	objects := make([]*File, 0, len(s.Files)+1)
	for i := range s.Files {
		objects = append(objects, &s.Files[i])
	}
	if s.Detail != nil {
		objects = append(objects, s.Detail)
	}
	return objects
}

// neededVersion returns the oldest format that can say what m says. Programs that
// read only older ones refuse it, where they would otherwise misread it.
func (m *Manifest) neededVersion() int {
	switch {
	case m.Health.Is(health.Diverged): // they would resume from it, and prune the way back
		return 3
	case m.RollbackTo != 0 || slices.ContainsFunc(m.Shares, func(s Share) bool { return s.Detail != nil }):
		return 2
	}
	return Version
}

// SetVersion gives m the version that its contents need.
func (m *Manifest) SetVersion() { m.Version = m.neededVersion() }

// AsRollback returns m, which has no shares, as a rollback to checkpoint n.
func (m *Manifest) AsRollback(n int64) *Manifest {
	rollback := *m
	rollback.RollbackTo, rollback.Shares = n, []Share{}
	rollback.SetVersion()
	return &rollback
}

// Files returns the files of all shares.
func (m *Manifest) Files() []*File {
	var files []*File
	for _, share := range m.Shares {
		for i := range share.Files {
			files = append(files, &share.Files[i])
		}
	}
	return files
}

// Objects returns the objects of all shares.
func (m *Manifest) Objects() []*File {
	var objects []*File
	for i := range m.Shares {
		objects = append(objects, m.Shares[i].Objects()...)
	}
	return objects
}

// NumberOf returns the number of m or of one of its ancestors, or 0.
func (m *Manifest) NumberOf(id string) int64 {
	if id == m.UUID {
		return m.Number
	}
	if i := slices.IndexFunc(m.Ancestors, func(a Ancestor) bool { return a.UUID == id }); i >= 0 {
		return m.Ancestors[i].Number
	}
	return 0
}

// Renumber returns m as checkpoint n of a store where its ancestors have the given
// numbers. If one has none, the result comes with ErrCorrupt.
func (m *Manifest) Renumber(n int64, numbers map[string]int64) (*Manifest, error) {
	moved := *m
	moved.Number, moved.Ancestors = n, slices.Clone(m.Ancestors)
	for i, a := range m.Ancestors {
		if numbers[a.UUID] == 0 {
			return &moved, Corruptf("%s, which it builds on, is missing or damaged", CheckpointDir(a.Number))
		}
		moved.Ancestors[i].Number = numbers[a.UUID]
	}
	return &moved, nil
}

// Merge joins the ranks' receipts into one manifest, with the status of the first.
// If they do not make a whole checkpoint, the error matches ErrUnfit. If their
// summaries leave that open, it is a NeedBlocks.
func Merge(receipts []*Manifest) (*Manifest, error) {
	m := *receipts[0]
	m.Shares, m.Ancestors = []Share{}, nil
	reports := make([]health.Report, len(receipts))
	for rank, receipt := range receipts {
		reports[rank] = receipt.Health
		m.Shares = append(m.Shares, receipt.Shares...)
		m.Timing = Timing{Save: max(m.Timing.Save, receipt.Timing.Save), Stall: max(m.Timing.Stall, receipt.Timing.Stall)}
		for _, a := range receipt.Ancestors {
			if m.NumberOf(a.UUID) == 0 {
				m.Ancestors = append(m.Ancestors, a)
			}
		}
	}
	m.Health = health.Join(reports...)
	m.SetVersion()
	err := cmp.Or(Unfit(m.checkSharedState()), m.checkBlocks())
	for i := range m.Shares {
		m.Shares[i].Blocks, m.Shares[i].Summary = nil, nil
	}
	return &m, err
}

// checkSharedState refuses a checkpoint of which each rank wrote only its part of
// something that the others do not have.
func (m *Manifest) checkSharedState() error {
	holders := map[[2]string]int{}
	for _, share := range m.Shares {
		holders[[2]string{share.Part, share.Shared}]++
	}
	for _, share := range m.Shares {
		count := holders[[2]string{share.Part, share.Shared}]
		if share.Shared != "" && count != m.WorldSize {
			return fmt.Errorf("part %q has state that all ranks must share, but only %d of %d have the same as rank %d; save what differs as shards",
				share.Part, count, m.WorldSize, share.Rank)
		}
	}
	return nil
}

// ListAncestors adds the checkpoints that m's shares read from, under the numbers that its base has for them.
func (m *Manifest) ListAncestors(base *Manifest) {
	add := func(id string) {
		if id != "" && m.NumberOf(id) == 0 {
			m.Ancestors = append(m.Ancestors, Ancestor{Number: base.NumberOf(id), UUID: id})
		}
	}
	for _, share := range m.Shares {
		add(share.Base)
	}
	for _, file := range m.Files() {
		for _, source := range file.Sources() {
			add(source.UUID)
		}
	}
}
